//! A pair's metrics under their public names.

use probe_core::value::Layout;
use serde::Serialize;

use crate::base::Number;
use crate::measure::metrics::{Basis, Metrics};
use crate::measure::values::Difference;

#[derive(Clone, Debug, Serialize)]
pub struct WorstElement {
    pub index: Vec<usize>,
    pub target: Number,
    pub golden: Number,
}

/// Those that need the elements are `None` where a side holds a summary.
#[derive(Clone, Debug, Serialize)]
pub struct Figures {
    pub basis: Basis,
    pub relative_l2: Number,
    pub row_error: Number,
    pub cosine: Number,
    pub max_absolute_error: Option<Number>,
    pub max_relative_error: Option<Number>,
    pub within_1_permille: Option<Number>,
    pub within_5_permille: Option<Number>,
    pub worst_element: Option<WorstElement>,
    pub target_non_finite: u64,
    pub golden_non_finite: u64,
}

impl Figures {
    /// Redacted figures have no element, nor one's error, which is that element where the other run has zero.
    /// Integers get none, since their distance could give an id away.
    pub fn of(difference: &Difference, layout: Option<&Layout>, redact: bool) -> Option<Self> {
        let figures = Self::new(difference.metrics()?, layout?);
        match difference {
            _ if !redact => Some(figures),
            Difference::Floats(_) => {
                Some(Self { worst_element: None, max_absolute_error: None, max_relative_error: None, ..figures })
            }
            _ => None,
        }
    }

    fn new(metrics: &Metrics, layout: &Layout) -> Self {
        let elements = metrics.elements;
        Self {
            basis: metrics.basis,
            relative_l2: Number(metrics.relative_l2),
            row_error: Number(metrics.signals.error.into()),
            cosine: Number(metrics.cosine),
            max_absolute_error: elements.map(|e| Number(e.max_absolute)),
            max_relative_error: elements.map(|e| Number(e.max_relative)),
            within_1_permille: elements.map(|e| Number(e.within_1_permille)),
            within_5_permille: elements.map(|e| Number(e.within_5_permille)),
            worst_element: elements.filter(|e| e.differing > 0).map(|e| WorstElement {
                index: layout.coordinates(e.worst.position as usize).to_vec(),
                target: Number(e.worst.target),
                golden: Number(e.worst.golden),
            }),
            target_non_finite: metrics.non_finite.target,
            golden_non_finite: metrics.non_finite.golden,
        }
    }
}
