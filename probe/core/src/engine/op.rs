//! What an engine states about a call.

use super::{Axis, Role};
use crate::format::record::{CallKind, Site};
use crate::recorder::{Output, Statement};
use crate::value::Name;

/// A call, with what the engine knows about it. Inputs and outputs are counted from 0, as [`Record`] lists them.
pub struct Op {
    pub(super) site: Site,
    pub(super) statement: Statement,
}

/// The outputs of a call that has ended, for [`Op::source`]. It holds none of their elements.
#[derive(Clone, Default)]
pub struct Outputs(pub(super) Vec<(Name, Output)>);

impl Op {
    /// Give it the path that it has in PyTorch.
    pub fn module(path: &str) -> Self {
        Self { site: Site::new(CallKind::Module, path, ""), statement: Statement::default() }
    }

    /// A kernel or a node of a graph, which runs in the module that is open.
    pub fn operator(name: &str) -> Self {
        Self { site: Site::new(CallKind::Operator, name, ""), statement: Statement::default() }
    }

    pub fn class(mut self, class: &str) -> Self {
        self.site.class = class.into();
        self
    }

    pub fn role(mut self, role: Role) -> Self {
        self.statement.role = Some(role);
        self
    }

    /// States that an input is an output of an earlier call of this pass.
    pub fn source(mut self, input: usize, outputs: &Outputs, output: usize) -> Self {
        if let Some((_, source)) = outputs.0.get(output) {
            self.statement.sources.insert(format!("input.{input}").into(), source.clone());
        }
        self
    }

    /// States what each dimension of an input stands for.
    pub fn input_axes(mut self, input: usize, axes: &[Axis]) -> Self {
        self.statement.axes.insert(format!("input.{input}").into(), axes.to_vec());
        self
    }

    /// States what each dimension of an output stands for.
    pub fn output_axes(mut self, output: usize, axes: &[Axis]) -> Self {
        self.statement.axes.insert(format!("output.{output}").into(), axes.to_vec());
        self
    }
}
