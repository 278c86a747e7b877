//! Records as they are written. The order of fields and variants here is the format, and so is that of the plain
//! types that they hold. The model in memory may know more, such as what another tool says of a tensor.
//!
//! A new kind of record or value is a variant at the end of its enum, so that these types read every older dump.

use serde::{Deserialize, Serialize};

use super::alarm::{Alarm, Tally};
use super::record::{self, CallKind, Collective, Gap, Outcome, RowRun, Table, Weight};
use super::stated::{Mesh, State, Stated, StatedRole};
use crate::value::{self, Content, Layout, Name, Slot};

#[derive(Serialize, Deserialize)]
pub(crate) enum StepRecord {
    Enter { call: u64, parent: Option<u64>, thread: u32, site: Site, inputs: Vec<Slot<Tensor>> },
    Exit { call: u64, outcome: Outcome, outputs: Vec<Slot<Tensor>>, dropped: u64 },
    Rows(Vec<RowRun>),
    Stated { call: u64, stated: Box<Stated> },
    Key(f64),
    State(State),
}

#[derive(Serialize, Deserialize)]
#[expect(clippy::large_enum_variant, reason = "nearly all of them are weights")]
pub(crate) enum RunRecord {
    Weight(Weight<Tensor>),
    Gap(Gap),
    Setting { name: Name, value: Name },
    End { failure: Option<Name> },
    Table(Table),
    Discard { step: u64 },
    Idle { step: u64 },
    ClassRole { class: Name, role: StatedRole },
    Mesh(Mesh),
    WeightsFrom { step: u64 },
    Alarm(Box<Alarm>),
    Watched(Tally),
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Site {
    kind: CallKind,
    name: Name,
    class: Name,
    source: Name,
    collective: Option<Collective>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Tensor {
    layout: Layout,
    stats: Stats,
    hash: Option<u64>,
    content: Content,
    gap: bool,
}

#[derive(Serialize, Deserialize)]
enum Stats {
    Absent,
    Plain(Figures),
    WithBits(Figures, u8),
}

#[derive(Serialize, Deserialize)]
struct Figures {
    min: f64,
    max: f64,
    mean: f64,
    norm: f64,
    nan: u64,
    pos_inf: u64,
    neg_inf: u64,
    lowest: u64,
}

impl From<Option<value::Stats>> for Stats {
    fn from(stats: Option<value::Stats>) -> Self {
        let Some(value::Stats { min, max, mean, norm, nan, pos_inf, neg_inf, lowest, significant_bits }) = stats else {
            return Self::Absent;
        };
        let figures = Figures { min, max, mean, norm, nan, pos_inf, neg_inf, lowest };
        match significant_bits {
            Some(bits) => Self::WithBits(figures, bits),
            None => Self::Plain(figures),
        }
    }
}

impl From<Stats> for Option<value::Stats> {
    fn from(stats: Stats) -> Self {
        let (Figures { min, max, mean, norm, nan, pos_inf, neg_inf, lowest }, significant_bits) = match stats {
            Stats::Absent => return None,
            Stats::Plain(figures) => (figures, None),
            Stats::WithBits(figures, bits) => (figures, Some(bits)),
        };
        Some(value::Stats { min, max, mean, norm, nan, pos_inf, neg_inf, lowest, significant_bits })
    }
}

impl From<value::Tensor> for Tensor {
    fn from(value::Tensor { layout, stats, hash, content, gap, .. }: value::Tensor) -> Self {
        Self { layout, stats: stats.into(), hash, content, gap }
    }
}

impl From<Tensor> for value::Tensor {
    fn from(Tensor { layout, stats, hash, content, gap }: Tensor) -> Self {
        Self { stats: stats.into(), hash, content, gap, ..Self::of_layout(layout) }
    }
}

impl From<record::Site> for Site {
    fn from(record::Site { kind, name, class, source, collective, .. }: record::Site) -> Self {
        Self { kind, name, class, source, collective }
    }
}

impl From<Site> for record::Site {
    fn from(Site { kind, name, class, source, collective }: Site) -> Self {
        Self { kind, name, class, source, collective, alias: Name::default() }
    }
}

fn converted<T, U: From<T>>(slots: Vec<Slot<T>>) -> Vec<Slot<U>> {
    slots.into_iter().map(|Slot { name, value }| Slot { name, value: value.map(U::from) }).collect()
}

/// The records have the same variants in both forms, so one definition serves both directions.
macro_rules! convert_records {
    ($from:ident => $to:ident) => {
        impl From<$from::StepRecord> for $to::StepRecord {
            fn from(record: $from::StepRecord) -> Self {
                match record {
                    $from::StepRecord::Enter { call, parent, thread, site, inputs } => {
                        Self::Enter { call, parent, thread, site: site.into(), inputs: converted(inputs) }
                    }
                    $from::StepRecord::Exit { call, outcome, outputs, dropped } => {
                        Self::Exit { call, outcome, outputs: converted(outputs), dropped }
                    }
                    $from::StepRecord::Rows(runs) => Self::Rows(runs),
                    $from::StepRecord::Stated { call, stated } => Self::Stated { call, stated },
                    $from::StepRecord::Key(key) => Self::Key(key),
                    $from::StepRecord::State(state) => Self::State(state),
                }
            }
        }

        impl From<$from::RunRecord> for $to::RunRecord {
            fn from(record: $from::RunRecord) -> Self {
                match record {
                    $from::RunRecord::Weight(Weight { module, name, buffer, tensor }) => {
                        Self::Weight(Weight { module, name, buffer, tensor: tensor.into() })
                    }
                    $from::RunRecord::Gap(gap) => Self::Gap(gap),
                    $from::RunRecord::Setting { name, value } => Self::Setting { name, value },
                    $from::RunRecord::End { failure } => Self::End { failure },
                    $from::RunRecord::Table(table) => Self::Table(table),
                    $from::RunRecord::Discard { step } => Self::Discard { step },
                    $from::RunRecord::Idle { step } => Self::Idle { step },
                    $from::RunRecord::ClassRole { class, role } => Self::ClassRole { class, role },
                    $from::RunRecord::Mesh(mesh) => Self::Mesh(mesh),
                    $from::RunRecord::WeightsFrom { step } => Self::WeightsFrom { step },
                    $from::RunRecord::Alarm(alarm) => Self::Alarm(alarm),
                    $from::RunRecord::Watched(tally) => Self::Watched(tally),
                }
            }
        }
    };
}

use super::wire;
convert_records!(record => wire);
convert_records!(wire => record);
