//! Every wiring that the widths of a site's values allow. The values themselves decide among them later.

use super::wiring::{Piece, Rope, Source, Wiring};
use crate::semantics::fused;

const HEAD_WIDTHS: std::ops::RangeInclusive<usize> = 4..=1024;

/// A site's values that have a row for each token, in the order of execution.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Sources {
    pub operands: Vec<Source>,
    /// Each with whether it is complex.
    pub tables: Vec<(Source, bool)>,
    pub result: Source,
}

fn divisors(number: usize) -> impl Iterator<Item = usize> {
    (1..=number).filter(move |&divisor| number.is_multiple_of(divisor))
}

pub fn wirings(sources: &Sources) -> Vec<Wiring> {
    let mut wirings = Vec::new();
    let widths = HEAD_WIDTHS.step_by(4).filter(|&width| sources.result.width.is_multiple_of(width));
    for heads in widths.map(|width| sources.result.width / width) {
        let unrotated = divisors(heads).flat_map(|kv_heads| grouped(sources, heads, kv_heads));
        for wiring in unrotated.chain(latent(sources, heads)) {
            let ropes = ropes(sources, &wiring).into_iter().map(Some);
            for rope in std::iter::once(None).chain(ropes) {
                let gates = gates(sources, &wiring).into_iter().map(Some);
                let with_gate = |gate| Wiring { rope: rope.clone(), gate, ..wiring.clone() };
                wirings.extend(std::iter::once(None).chain(gates).map(with_gate));
            }
        }
    }
    wirings
}

/// The ways to find q, k and v in one value, as the channel at which each of their heads begins.
fn fused_layouts(heads: usize, kv_heads: usize, width: usize) -> [[Vec<usize>; 3]; 2] {
    let parts = [0..heads, heads..heads + kv_heads, heads + kv_heads..heads + 2 * kv_heads];
    let part_by_part = parts.map(|heads| heads.map(|head| head * width).collect());
    [part_by_part, fused::group_by_group(heads, kv_heads, width)]
}

/// For heads of one width, where groups of query heads share a key and a value.
fn grouped(sources: &Sources, heads: usize, kv_heads: usize) -> Vec<Wiring> {
    let width = sources.result.width / heads;
    let [mut queries, mut keys, mut values] = [Vec::new(), Vec::new(), Vec::new()];
    for &source in &sources.operands {
        let strided = |count, first, stride| Piece::strided(source, count, first, stride, width);
        if source.width == heads * width {
            queries.push(strided(heads, 0, width));
        }
        // Each head's gate follows its q.
        if source.width == 2 * heads * width {
            queries.push(strided(heads, 0, 2 * width));
        }
        if source.width == kv_heads * width {
            keys.push(strided(kv_heads, 0, width));
            values.push(strided(kv_heads, 0, width));
        }
        if source.width == 2 * kv_heads * width {
            keys.extend([strided(kv_heads, 0, width), strided(kv_heads, 0, 2 * width)]);
            values.extend([strided(kv_heads, kv_heads * width, width), strided(kv_heads, width, 2 * width)]);
        }
        if source.width == (heads + 2 * kv_heads) * width {
            for layout in fused_layouts(heads, kv_heads, width) {
                for (pieces, starts) in [&mut queries, &mut keys, &mut values].into_iter().zip(layout) {
                    let piece = Piece { source, starts, width };
                    pieces.extend((!pieces.contains(&piece)).then_some(piece));
                }
            }
        }
    }
    let overlap = |a: &Piece, b: &Piece| a.source == b.source && a.starts.iter().any(|start| b.starts.contains(start));
    let mut wirings = Vec::new();
    for q in &queries {
        for k in keys.iter().filter(|k| !overlap(q, k)) {
            for v in values.iter().filter(|v| !overlap(q, v) && !overlap(k, v)) {
                wirings.push(plain(sources, q.clone(), vec![k.clone()], v.clone()));
            }
        }
    }
    wirings
}

/// For heads whose keys are wider than their values. In latent attention, one value holds each head's key and value,
/// and the end of another holds the part of the key that all heads share.
fn latent(sources: &Sources, heads: usize) -> Vec<Wiring> {
    let (value_width, mut wirings) = (sources.result.width / heads, Vec::new());
    let operands = &sources.operands;
    let triples =
        operands.iter().flat_map(|&q| operands.iter().flat_map(move |&a| operands.iter().map(move |&b| [q, a, b])));
    for [q, first, second] in triples.filter(|[q, a, b]| q != a && q != b && a != b && q.width.is_multiple_of(heads)) {
        let key_width = q.width / heads;
        let kv_heads = first.width / key_width;
        let is_plain = kv_heads > 0 && heads.is_multiple_of(kv_heads) && first.width == kv_heads * key_width;
        if is_plain && key_width != value_width && second.width == kv_heads * value_width {
            wirings.push(plain(
                sources,
                Piece::whole(q, heads),
                vec![Piece::whole(first, kv_heads)],
                Piece::whole(second, kv_heads),
            ));
        }
        let own_width = (first.width / heads).saturating_sub(value_width);
        let shared_width = key_width.saturating_sub(own_width);
        if first.width.is_multiple_of(heads) && own_width > 0 && (1..second.width).contains(&shared_width) {
            let stride = own_width + value_width;
            let own = Piece::strided(first, heads, 0, stride, own_width);
            let shared = Piece::strided(second, heads, second.width - shared_width, 0, shared_width);
            let v = Piece::strided(first, heads, own_width, stride, value_width);
            wirings.push(plain(sources, Piece::whole(q, heads), vec![own, shared], v));
        }
    }
    wirings
}

fn plain(sources: &Sources, q: Piece, k: Vec<Piece>, v: Piece) -> Wiring {
    Wiring { result: Piece::whole(sources.result, q.starts.len()), q, k, v, gate: None, rope: None }
}

fn ropes(sources: &Sources, wiring: &Wiring) -> Vec<Rope> {
    // Each listing is its tables, how far apart they have their angles, and how many angles there are.
    let mut listings = Vec::new();
    for (index, &(table, is_complex)) in sources.tables.iter().enumerate() {
        let half = table.width / 2;
        match sources.tables.get(index + 1) {
            _ if is_complex => listings.push((table, None, 2, half)),
            Some(&(sines, false)) if sines.width == table.width => {
                listings.extend(
                    [(1, half), (2, half), (1, table.width)].map(|(stride, pairs)| (table, Some(sines), stride, pairs)),
                );
            }
            _ => {}
        }
    }
    let mut ropes = Vec::new();
    for (cosines, sines, stride, pairs) in listings {
        let Some(spare) = wiring.q.width.checked_sub(2 * pairs).filter(|_| pairs > 0) else { continue };
        let starts = match &wiring.k[..] {
            [own, _] if own.width == spare => vec![spare],
            [_, _] => vec![],
            _ if spare == 0 => vec![0],
            _ => vec![0, spare],
        };
        for start in starts {
            ropes.extend([false, true].map(|turns_neighbours| Rope {
                cosines,
                sines,
                stride,
                pairs,
                turns_neighbours,
                start,
            }));
        }
    }
    ropes
}

fn gates(sources: &Sources, wiring: &Wiring) -> Vec<Piece> {
    let (heads, width) = (wiring.heads(), wiring.v.width);
    let is_free = |source: Source| wiring.sources().all(|used| used != source);
    let gate = |&source: &Source| {
        if source.width == 2 * heads * width && (is_free(source) || source == wiring.q.source) {
            Some(Piece::strided(source, heads, width, 2 * width, width))
        } else {
            (is_free(source) && [heads, heads * width].contains(&source.width)).then(|| Piece::whole(source, heads))
        }
    };
    sources.operands.iter().filter_map(gate).collect()
}
