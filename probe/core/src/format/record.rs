//! The entries of the index, as the recorder and the readers hold them. `wire` has them as they are written.

use serde::{Deserialize, Serialize};

use super::alarm::{Alarm, Tally};
use super::stated::{Mesh, State, Stated, StatedRole};
use crate::value::{Name, Slot, Tensor};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum CallKind {
    Module,
    Operator,
    /// A value handed to `save()`.
    Saved,
    /// What the recorder has noted for the watch. Readers keep these apart from the step's calls.
    Note,
}

/// What is being called.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Site {
    pub kind: CallKind,
    /// A module's attribute path, or the name of an operator or saved value.
    pub name: Name,
    pub class: Name,
    /// The user's line that made the call; empty if unknown.
    pub source: Name,
    pub collective: Option<Collective>,
    /// In another tool's dump, that tool's own name for the call.
    pub alias: Name,
}

impl Site {
    pub fn new(kind: CallKind, name: &str, class: &str) -> Self {
        Self {
            kind,
            name: name.into(),
            class: class.into(),
            source: Name::default(),
            collective: None,
            alias: Name::default(),
        }
    }

    pub fn label(&self) -> &Name {
        label(&self.alias, &self.name, &self.class)
    }
}

/// What to call a call. The root module's path is empty, so it goes by its class.
pub fn label<'a>(alias: &'a Name, name: &'a Name, class: &'a Name) -> &'a Name {
    [alias, name].into_iter().find(|text| !text.is_empty()).unwrap_or(class)
}

/// The same on every rank that takes part in one collective call.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Collective {
    pub group: Name,
    pub number: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Outcome {
    Returned,
    /// The exception's type and message.
    Raised(Name),
}

/// Consecutive token rows of a step that belong to one request.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RowRun {
    /// `None` for padding.
    pub request: Option<Name>,
    pub rows: u64,
    pub first_position: Option<u64>,
    /// One for each row, or none if they are unknown.
    pub tokens: Vec<i64>,
    /// The request's tokens from position 0 up to these rows, if no earlier record lists them.
    pub earlier_tokens: Vec<i64>,
}

/// What happened within a step. Records are stored in the order in which they happened.
#[derive(Clone, Debug, PartialEq)]
pub enum StepRecord<T = Tensor> {
    Enter {
        call: u64,
        parent: Option<u64>,
        thread: u32,
        site: Site,
        inputs: Vec<Slot<T>>,
    },
    Exit {
        call: u64,
        outcome: Outcome,
        outputs: Vec<Slot<T>>,
        dropped: u64,
    },
    Rows(Vec<RowRun>),
    /// It stands anywhere after its call's `Enter`.
    Stated {
        call: u64,
        stated: Box<Stated>,
    },
    /// What tells this step from the others of its run, such as a diffusion model's timestep.
    Key(f64),
    State(State),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Weight<T = Tensor> {
    pub module: Name,
    pub name: Name,
    /// A buffer may hold running state, where a parameter comes from the checkpoint.
    pub buffer: bool,
    pub tensor: T,
}

/// A module that looks rows up by index.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Table {
    pub module: Name,
    pub rows: u64,
    pub padding_index: Option<u64>,
}

/// Records that were asked for in these steps and are not in the index at all.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gap {
    pub first_step: u64,
    pub last_step: u64,
    pub records: u64,
}

/// What holds for the whole process.
#[derive(Clone, Debug, PartialEq)]
pub enum RunRecord<T = Tensor> {
    Weight(Weight<T>),
    Gap(Gap),
    /// A setting that became known or changed after the manifest was written.
    Setting {
        name: Name,
        value: Name,
    },
    /// The last record. `failure` says why recording stopped early.
    End {
        failure: Option<Name>,
    },
    Table(Table),
    /// Takes back all that this step holds so far, as after an engine's dummy run.
    Discard {
        step: u64,
    },
    /// The engine had nothing left to do after this step, and may be killed without being asked to close.
    Idle {
        step: u64,
    },
    /// The role of every call of a class.
    ClassRole {
        class: Name,
        role: StatedRole,
    },
    Mesh(Mesh),
    /// The weights that follow were read again, and hold from this step on.
    WeightsFrom {
        step: u64,
    },
    Alarm(Box<Alarm>),
    /// It takes the place of the one before.
    Watched(Tally),
}

/// The name under which the noise that a diffusion program draws is saved.
pub const NOISE: &str = "probe.noise";
