//! Where the tokens of a forward pass stand in their texts, as far as the writer can tell while the pass runs.

use super::snapshot::Snapshot;
use crate::format::record::RowRun;
use crate::value::{Layout, Slot};

const IDS: [&str; 3] = ["kwargs.decoder_input_ids", "kwargs.input_ids", "input.0"];
/// SGLang hands its model the ids and their positions in this order.
const POSITIONS: [&str; 4] = ["kwargs.position_ids", "kwargs.positions", "kwargs.cache_position", "input.1"];
pub(super) const MASK: &str = "kwargs.attention_mask";

pub(super) struct Positions {
    /// Of one sequence of the batch.
    pub length: usize,
    /// `None` for padding.
    pub of_tokens: Vec<Option<usize>>,
}

fn integers<'a>(inputs: &'a [Slot<Snapshot>], names: &[&str]) -> Option<(&'a Layout, Vec<i128>)> {
    let read = |name: &&str| {
        let Snapshot { layout, held, .. } = inputs.iter().find(|slot| slot.name.as_str() == *name)?.value.tensor()?;
        let is_a_list = layout.dtype.is_numeric() && !layout.dtype.is_float() && (1..=2).contains(&layout.shape.len());
        let bytes = if is_a_list && layout.elements() > 0 { held.elements() } else { None }?;
        Some((layout, (0..layout.elements()).map(|index| layout.dtype.integer_at(bytes, index)).collect()))
    };
    names.iter().find_map(read)
}

impl Positions {
    /// From the inputs of an outermost call, and the rows that the engine has listed by then. `None` without token ids.
    pub fn of_pass(inputs: &[Slot<Snapshot>], listed: &[RowRun]) -> Option<Self> {
        let (ids, _) = integers(inputs, &IDS)?;
        let (tokens, length) = (ids.elements(), ids.width());
        let of_listed = || {
            let of_run = |run: &'_ RowRun| {
                let first = run.first_position;
                (0..run.rows).map(move |row| Some((first? + row) as usize))
            };
            let is_complete = listed.iter().map(|run| run.rows).sum::<u64>() == tokens as u64
                && listed.iter().all(|run| run.request.is_none() || run.first_position.is_some());
            is_complete.then(|| listed.iter().flat_map(of_run).collect())
        };
        let of_mask = || {
            let (layout, mask) = integers(inputs, &[MASK])?;
            let fits = layout.rows() == ids.rows() && layout.width() >= length;
            fits.then(|| mask.chunks(layout.width()).flat_map(|row| counted(row).skip(row.len() - length)).collect())
        };
        let as_given = || {
            let (_, positions) = integers(inputs, &POSITIONS).filter(|(layout, _)| layout.width() == length)?;
            Some(
                positions.iter().cycle().take(tokens).map(|&it| u32::try_from(it).ok().map(|it| it as usize)).collect(),
            )
        };
        let in_order = || (0..tokens).map(|token| Some(token % length)).collect();
        Some(Self { length, of_tokens: of_listed().or_else(of_mask).or_else(as_given).unwrap_or_else(in_order) })
    }
}

/// The position of each token that a mask lets through.
fn counted(mask: &[i128]) -> impl Iterator<Item = Option<usize>> {
    mask.iter().scan(0, |count, &kept| {
        *count += usize::from(kept != 0);
        Some((kept != 0).then(|| *count - 1))
    })
}
