//! Where a request's KV cache is wrong, for a picture of its pages.

use std::ops::Range;

use probe_core::format::alarm::{Alarm, Cause, Found, StateKind};
use probe_core::value::Name;
use serde::Serialize;

#[derive(Clone, Debug, Serialize)]
pub struct DamagedCache {
    pub request: Option<Name>,
    /// They ascend.
    pub positions: Vec<Range<u64>>,
    pub wrong_layers: u64,
    pub checked_layers: u64,
    /// The pages whose keys it holds there, or in some of those positions.
    pub source: Option<Source>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Source {
    pub request: Name,
    pub positions: Range<u64>,
}

impl DamagedCache {
    /// `None` unless the ledger has objected to some positions of a KV cache.
    pub fn of_alarm(alarm: &Alarm) -> Option<Self> {
        let Cause::State(objection) = &alarm.cause else { return None };
        let source = match &objection.found {
            Found::Foreign { origin, positions, .. } => {
                Some(Source { request: origin.request.clone(), positions: positions.clone() })
            }
            Found::Unknown | Found::Zeros => None,
        };
        (objection.kind == StateKind::KvCache && !objection.positions.is_empty()).then(|| Self {
            request: alarm.request.clone(),
            positions: objection.positions.clone(),
            wrong_layers: objection.layers.iter().map(|layers| layers.end.saturating_sub(layers.start)).sum(),
            checked_layers: objection.checked_layers,
            source,
        })
    }
}
