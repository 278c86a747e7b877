//! Folds the sketches of attention's heads while each sequence decodes one token.
//!
//! A head's row is no wider than its sketch, and operators hand on the whole KV cache in every step. So these rows share
//! their sketches. The values around attention keep a row for each request.

use rustc_hash::FxHashSet;

use super::snapshot::{Keep, Snapshot};
use crate::format::record::{CallKind, StepRecord};
use crate::value::{Layout, Slot, Value};

/// One wrong row among so many still puts its group 18% off, however long the cache is.
const ROWS_IN_A_GROUP: usize = 32;
/// As in `[batch, heads, tokens, width]`. With fewer, rows may be those of experts, which are paired one by one.
const FEWEST_DIMENSIONS: usize = 4;

#[derive(Default)]
pub(super) struct HeadFolder {
    is_decoding: bool,
    open_operators: FxHashSet<u64>,
}

impl HeadFolder {
    pub fn fold(&mut self, record: &mut StepRecord<Snapshot>) {
        match record {
            StepRecord::Enter { parent: None, site, inputs, .. } if site.kind == CallKind::Module => {
                let first = inputs.iter().find_map(|slot| slot.value.tensor());
                self.is_decoding = first.is_some_and(|tensor| has_one_token_each(&tensor.layout));
            }
            StepRecord::Enter { call, parent: Some(_), site, inputs, .. }
                if self.is_decoding && site.kind == CallKind::Operator =>
            {
                self.open_operators.insert(*call);
                fold_rows(inputs);
            }
            StepRecord::Exit { call, outputs, .. } if self.open_operators.remove(call) => fold_rows(outputs),
            _ => {}
        }
    }
}

/// A model is given ids, or else hidden states.
fn has_one_token_each(input: &Layout) -> bool {
    let tokens = if input.dtype.is_float() { input.rows() } else { input.elements() };
    let is_a_column = matches!(input.shape[..], [_, 1] | [_, 1, _]) && tokens == input.shape[0];
    tokens == 1 || is_a_column
}

fn fold_rows(slots: &mut [Slot<Snapshot>]) {
    for slot in slots {
        if let Value::Tensor(Snapshot { layout, keep: Keep::Summary { max_groups }, .. }) = &mut slot.value
            && layout.shape.len() >= FEWEST_DIMENSIONS
        {
            *max_groups = layout.rows().div_ceil(ROWS_IN_A_GROUP).clamp(1, *max_groups);
        }
    }
}
