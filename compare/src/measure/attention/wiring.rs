//! How one run's values make up q, k and v: which channels each head takes, and how the rope turns them.

use std::ops::Range;

use ndarray::Array2;
use probe_core::error::Result;

use super::kernel::{Operands, Query};
use super::lanes::part_of_row;
use super::stored::Reader;
use crate::measure::vectors::with_widest;
use crate::semantics::callee::Key;
use crate::semantics::tokens::Row;

/// A recorded value, with its channels for each token.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Source {
    pub value: Key,
    pub width: usize,
}

/// As many channels of one value for each head.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Piece {
    pub source: Source,
    pub starts: Vec<usize>,
    pub width: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Wiring {
    pub q: Piece,
    /// Latent attention has a second piece, which all heads share.
    pub k: Vec<Piece>,
    pub v: Piece,
    /// The result is multiplied by its sigmoid. It has one channel for each head, or one for each of the result's.
    pub gate: Option<Piece>,
    pub rope: Option<Rope>,
    pub result: Piece,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    pub cosines: Source,
    /// `None` if the table is complex, so that each sine follows its cosine.
    pub sines: Option<Source>,
    /// How far apart a table has its angles. Some list each angle twice in a row.
    pub stride: usize,
    pub pairs: usize,
    /// Each channel turns with its neighbour, and not with its like in the second half.
    pub turns_neighbours: bool,
    /// The first channel of a head that it turns.
    pub start: usize,
}

/// Channels of a value that lie side by side, and the column of a matrix at which they go.
pub struct Span {
    pub channels: Range<usize>,
    pub column: usize,
}

impl Piece {
    /// For a matrix whose heads are `head_width` wide, and have this piece from their column `offset` on.
    pub fn spans(&self, offset: usize, head_width: usize) -> Vec<Span> {
        let mut spans = Vec::<Span>::new();
        for (head, &start) in self.starts.iter().enumerate() {
            match spans.last_mut() {
                Some(last) if last.channels.end == start && self.width == head_width => last.channels.end += self.width,
                _ => spans.push(Span { channels: start..start + self.width, column: head * head_width + offset }),
            }
        }
        spans
    }

    /// For heads that begin at `first`, and lie `stride` channels apart.
    pub fn strided(source: Source, heads: usize, first: usize, stride: usize, width: usize) -> Self {
        Self { source, starts: (0..heads).map(|head| first + head * stride).collect(), width }
    }

    pub fn whole(source: Source, heads: usize) -> Self {
        Self::strided(source, heads, 0, source.width / heads, source.width / heads)
    }
}

impl Wiring {
    pub fn heads(&self) -> usize {
        self.q.starts.len()
    }

    pub fn last_head(&self) -> Self {
        let last = |piece: &Piece| Piece { starts: piece.starts[piece.starts.len() - 1..].to_vec(), ..*piece };
        Self {
            q: last(&self.q),
            k: self.k.iter().map(last).collect(),
            v: last(&self.v),
            gate: self.gate.as_ref().map(last),
            rope: self.rope.clone(),
            result: last(&self.result),
        }
    }

    pub fn sources(&self) -> impl Iterator<Item = Source> + '_ {
        let pieces = [&self.q, &self.v, &self.result].into_iter().chain(&self.k).chain(&self.gate);
        let tables = self.rope.iter().flat_map(|rope| [rope.cosines].into_iter().chain(rope.sines));
        pieces.map(|piece| piece.source).chain(tables)
    }

    /// `context` has the row for each position. `None` if the dump lacks a tensor.
    pub fn read(&self, reader: &mut Reader<'_>, context: &[Row], queries: &[Query]) -> Result<Option<Operands>> {
        let rows: Vec<Row> = queries.iter().map(|query| context[query.position]).collect();
        let mut of_queries = |piece: &Piece| reader.heads(std::slice::from_ref(piece), &rows);
        let (Some(q), Some(result)) = (of_queries(&self.q)?, of_queries(&self.result)?) else { return Ok(None) };
        self.complete(reader, context, queries, q, result)
    }

    /// Reads the other operands, and applies the rope.
    pub fn complete(
        &self,
        reader: &mut Reader<'_>,
        context: &[Row],
        queries: &[Query],
        mut q: Array2<f32>,
        result: Array2<f32>,
    ) -> Result<Option<Operands>> {
        let rows: Vec<Row> = queries.iter().map(|query| context[query.position]).collect();
        let of_queries = |piece: &Piece| reader.heads(std::slice::from_ref(piece), &rows);
        let gates = match self.gate.as_ref().map(of_queries).transpose()? {
            Some(None) => return Ok(None),
            gates => gates.flatten().map(|gates| gates.mapv(|gate| 1.0 / (1.0 + (-gate).exp()))),
        };
        let v = reader.heads(std::slice::from_ref(&self.v), context)?;
        let (Some(mut k), Some(v)) = (reader.heads(&self.k, context)?, v) else { return Ok(None) };
        if let Some(rope) = &self.rope {
            for (heads, rows) in [(&mut q, &rows[..]), (&mut k, context)] {
                let Some(angles) = rope.angles(reader, rows)? else { return Ok(None) };
                with_widest(
                    #[inline(always)]
                    |_| rope.turn(heads, self.q.width, &angles),
                );
            }
        }
        let (heads, kv_heads) = (self.heads(), self.v.starts.len());
        Ok(Some(Operands { q, q_steps: None, k, v, gates, result, heads, kv_heads, queries: queries.to_vec() }))
    }
}

impl Rope {
    /// The cosines and the sines, with a column for each pair of channels.
    fn angles(&self, reader: &mut Reader<'_>, rows: &[Row]) -> Result<Option<[Array2<f32>; 2]>> {
        let mut read = |source: Source, first: usize| {
            if self.stride == 1 {
                return reader.heads(&[Piece::strided(source, 1, 0, 0, self.pairs)], rows);
            }
            let table = reader.heads(&[Piece::whole(source, 1)], rows)?;
            let spread = |table: Array2<f32>| {
                Array2::from_shape_fn((rows.len(), self.pairs), |(row, pair)| table[(row, first + pair * self.stride)])
            };
            Ok(table.map(spread))
        };
        let cosines = read(self.cosines, 0)?;
        let sines = match self.sines {
            Some(sines) => read(sines, 0)?,
            None => read(self.cosines, 1)?,
        };
        Ok(cosines.zip(sines).map(Into::into))
    }

    #[inline(always)]
    fn turn(&self, heads: &mut Array2<f32>, head_width: usize, [cosines, sines]: &[Array2<f32>; 2]) {
        let turn = |x: &mut f32, y: &mut f32, (cosine, sine): (&f32, &f32)| {
            (*x, *y) = (*x * cosine - *y * sine, *y * cosine + *x * sine);
        };
        let width = heads.ncols();
        let rows = heads.as_slice_mut().expect("our matrices are in the standard layout").chunks_exact_mut(width);
        for (index, row) in rows.enumerate() {
            let (cosines, sines) = (part_of_row(cosines, index, 0, 1), part_of_row(sines, index, 0, 1));
            for head in row.chunks_exact_mut(head_width) {
                let (turned, angles) = (&mut head[self.start..][..2 * self.pairs], cosines.iter().zip(sines));
                if self.turns_neighbours {
                    turned.as_chunks_mut().0.iter_mut().zip(angles).for_each(|([x, y], angle)| turn(x, y, angle));
                } else {
                    let (low, high) = turned.split_at_mut(self.pairs);
                    low.iter_mut().zip(high).zip(angles).for_each(|((x, y), angle)| turn(x, y, angle));
                }
            }
        }
    }
}
