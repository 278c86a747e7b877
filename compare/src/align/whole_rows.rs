//! Where a run has kept only some rows of a long prompt whole, the rows that both runs have kept are compared as usual.
//! The others are compared by their sketches.

use std::sync::Arc;

use probe_core::dump::{Rank, StoredRows};
use probe_core::error::Result;
use probe_core::thinned::{BLOCK, blocks_in};
use probe_core::value::Tensor;

use super::Skip;
use super::gathering::{Gathering, Part};
use super::plan::{Counterpart, Plan};
use super::rotation::Rotation;
use crate::base::{Both, Run};
use crate::semantics::axes::TokenAxis;
use crate::semantics::runs;

/// The rows of an entry that are not whole in both runs.
pub(crate) struct SketchedRows {
    /// The elements of one of these rows.
    pub width: usize,
    /// Each of the target's rows, with its sums in both runs.
    pub rows: Vec<(usize, Both<Vec<f32>>)>,
}

fn counterpart_of(gathering: Gathering) -> Counterpart {
    if gathering.rows.is_empty() {
        Counterpart::None(Skip::Thinned)
    } else {
        Counterpart::Gathered(Arc::new(gathering))
    }
}

impl Gathering {
    /// Leaves out the rows that the golden run or the `target` has only sketched.
    pub(super) fn cut_to_whole_rows(self, target: Option<(&Rank, &Tensor)>) -> Result<Self> {
        let mut is_lacking = vec![false; self.rows.last().map_or(0, |last| last + 1)];
        if let Some((rank, tensor)) = target.filter(|(_, tensor)| tensor.content.is_thinned())
            && let Some(stored) = StoredRows::read(&*rank.source, tensor)?
        {
            self.rows.iter().for_each(|&row| is_lacking[row] = !stored.holds(row * self.width, self.width));
        }
        for part in self.parts.iter().filter(|part| part.tensor.content.is_thinned()) {
            let Some(stored) = StoredRows::read(&*part.source, &part.tensor)? else { continue };
            part.rows.iter().for_each(|&(row, own)| is_lacking[row] |= !stored.holds(own * part.width, part.width));
        }
        Ok(if is_lacking.contains(&true) { self.with_rows(|row| !is_lacking[row]) } else { self })
    }

    fn with_rows(self, is_kept: impl Fn(usize) -> bool + Copy) -> Self {
        let cut = |part: &Part| {
            let rows = part.rows.iter().copied().filter(|&(row, _)| is_kept(row));
            Part { rows: Arc::new(rows.collect()), ..part.clone() }
        };
        let kept = Self::new(self.parts.iter().map(cut).collect(), self.width, self.is_sum);
        let rotation = self.rotation.clone().map(|rotation| {
            let Rotation { cosines, sines, head_width } = *rotation;
            Box::new(Rotation { cosines: cosines.with_rows(is_kept), sines: sines.with_rows(is_kept), head_width })
        });
        Self {
            origins: self.origins.clone(),
            reordered: self.reordered,
            rotation,
            of_all_rows: Some(Box::new(self)),
            ..kept
        }
    }

    /// For each of its rows. `None` unless the blocks of all parts fall on those of a target whose rows have `last` elements.
    fn sums(&self, last: usize) -> Result<Option<Vec<Vec<f32>>>> {
        let mut sums = vec![vec![0.0; self.width / last * blocks_in(last)]; self.rows.len()];
        for Part { source, tensor, width, columns, at, sign, rows, .. } in &self.parts {
            let own_last = tensor.layout.width();
            let is_aligned =
                [last, own_last, columns.start, columns.end, *at].iter().all(|it| it.is_multiple_of(BLOCK));
            let is_alike = (own_last, *width, columns.len()) == (last, self.width, self.width);
            let fits = (is_aligned || is_alike) && width.is_multiple_of(own_last) && tensor.layout.dtype.fits_f32();
            let (true, Some(stored)) = (fits, StoredRows::read(&**source, tensor)?) else { return Ok(None) };
            let side_by_side = width / own_last;
            for &(row, own) in rows.iter() {
                let own = stored.sums(own * side_by_side..(own + 1) * side_by_side);
                let own = if is_alike { &own[..] } else { &own[columns.start / BLOCK..columns.end / BLOCK] };
                let totals = &mut sums[self.place_of(row)][at / BLOCK..];
                totals.iter_mut().zip(own).for_each(|(total, sum)| *total += *sign as f32 * sum);
            }
        }
        Ok(Some(sums))
    }
}

impl Plan {
    /// Cuts each entry down to the rows that can be judged by their elements.
    pub(super) fn gather_whole_rows(&mut self) -> Result<()> {
        for entry in 0..self.entries.len() {
            let is_thinned =
                Both::from_fn(|run| self.tensor(entry, run)).any(|it| it.is_some_and(|it| it.content.is_thinned()));
            if is_thinned && let Some(gathering) = self.as_a_gathering(entry) {
                let target = self.tensor(entry, Run::Target).map(|tensor| (&*self.ranks.target, tensor));
                self.entries[entry].counterpart = counterpart_of(gathering.cut_to_whole_rows(target)?);
            }
        }
        // Keys are whole, but an error in them cannot be judged in a row whose inputs went unseen.
        let Some(is_seen) = self.tokens_seen_throughout() else { return Ok(()) };
        for entry in 0..self.entries.len() {
            let is_float = self.tensor(entry, Run::Target).is_some_and(|tensor| tensor.layout.dtype.is_float());
            let (Some(axis), true) = (self.token_axis(entry), is_float && !self.has_sketched_rows(entry)) else {
                continue;
            };
            let gathering = match &self.entries[entry].counterpart {
                Counterpart::Gathered(gathering) => Some(Gathering::clone(gathering)),
                _ => self.as_a_gathering(entry),
            };
            if let Some(gathering) = gathering {
                let width = gathering.width;
                self.entries[entry].counterpart =
                    counterpart_of(gathering.with_rows(|row| is_seen[axis.token_at(row * width)]));
            }
        }
        Ok(())
    }

    /// The golden call's own value, without the padding.
    fn as_a_gathering(&self, entry: usize) -> Option<Gathering> {
        let tensors = Both::from_fn(|run| self.tensor(entry, run)).complete()?;
        let shapes = tensors.map(|tensor| (tensor.layout.rows(), tensor.layout.width()));
        if !matches!(self.entries[entry].counterpart, Counterpart::Recorded) || !shapes.are_equal() {
            return None;
        }
        let ((count, width), padding) = (shapes.target, self.padding(entry));
        let rows = (0..count).filter(|&row| !padding.as_ref().is_some_and(|padding| padding[row]));
        let part = Part {
            rows: Arc::new(rows.map(|row| (row, row)).collect()),
            ..Part::whole(self.ranks.golden.source.clone(), Arc::new(tensors.golden.clone()), width)
        };
        Some(Gathering::new(vec![part], width, false))
    }

    fn token_axis(&self, entry: usize) -> Option<TokenAxis> {
        self.graphs.target.token_axis(self.node(entry, Run::Target)?)
    }

    /// A flag for each token, if sketched rows cannot be compared: against a summary, or against a replay.
    fn tokens_seen_throughout(&self) -> Option<Vec<bool>> {
        let is_replay = runs::is_rank_of_a_replay(&self.ranks.golden);
        (0..self.entries.len()).filter(|&entry| self.has_sketched_rows(entry)).find_map(|entry| {
            let Counterpart::Gathered(whole) = &self.entries[entry].counterpart else { return None };
            let can_be_compared =
                !is_replay && whole.has_elements() && self.tensor(entry, Run::Target)?.content.has_whole_rows();
            let axis = if can_be_compared { None } else { self.token_axis(entry) }?;
            let mut is_seen = vec![false; axis.tokens()];
            whole.rows.iter().for_each(|row| is_seen[axis.token_at(row * whole.width)] = true);
            Some(is_seen)
        })
    }

    pub(crate) fn has_sketched_rows(&self, entry: usize) -> bool {
        matches!(&self.entries[entry].counterpart, Counterpart::Gathered(it) if it.of_all_rows.is_some())
    }

    /// `None` also where sketches cannot follow the recipe, as through a rotation. The values after it then show those rows.
    pub(crate) fn sketched_rows(&self, entry: usize) -> Result<Option<SketchedRows>> {
        let (Counterpart::Gathered(whole), Some(tensor)) =
            (&self.entries[entry].counterpart, self.tensor(entry, Run::Target))
        else {
            return Ok(None);
        };
        let (last, width) = (tensor.layout.width(), whole.width);
        let is_plain =
            whole.rotation.is_none() && whole.reordered.is_none() && whole.parts.iter().all(|it| it.sign > 0.0);
        let (Some(all), true) =
            (&whole.of_all_rows, is_plain && width.is_multiple_of(last) && tensor.layout.dtype.fits_f32())
        else {
            return Ok(None);
        };
        let Some((stored, of_golden)) = StoredRows::read(&*self.ranks.target.source, tensor)?.zip(all.sums(last)?)
        else {
            return Ok(None);
        };
        let sketched = all.rows.iter().zip(of_golden).filter(|(row, _)| whole.rows.binary_search(row).is_err());
        let of_target = |row: usize| stored.sums(row * width / last..(row + 1) * width / last);
        let rows = sketched.map(|(&row, golden)| (row, Both::new(of_target(row), golden)));
        Ok(Some(SketchedRows { width, rows: rows.collect() }))
    }
}
