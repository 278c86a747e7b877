//! The commands that record the operators of the module at fault.

use probe_core::dump::Phase;
use probe_core::format::record::CallKind;
use probe_core::value::Name;

use super::case::Case;
use crate::base::next_step::{Advice, NextStep, Recording, Runs};
use crate::judge::Kind;
use crate::semantics::runs;
use crate::semantics::tokens::Unit;

fn operators(runs: Runs, module: &Name, steps: (u64, u64), keep_weights: bool) -> NextStep {
    NextStep::Record { runs, with: Recording::Operators { module: module.clone(), steps, keep_weights } }
}

impl Case<'_> {
    /// None if these dumps have the operators already.
    pub(super) fn zoom(&self) -> Vec<Advice> {
        let has_operators = self.step.calls.iter().any(|call| call.kind == CallKind::Operator);
        let is_of_a_result = matches!(self.finding.kind, Kind::Value | Kind::NonFinite | Kind::Downcast | Kind::Bits)
            && self.step.calls[self.finding.call as usize].phase == Phase::Forward;
        let module = self.finding.owner.and_then(|owner| self.step.module_of(owner));
        let (Some(module), true, false) = (module, is_of_a_result, has_operators) else { return Vec::new() };
        let step = self.step.step;
        if !self.alignment.dumps().all(runs::can_record_operators) {
            return Vec::new();
        }
        if self.view.rank.is_replay {
            let record = operators(Runs::Target, &module.recorded_name, (step, step), true);
            return vec![record.worded(|step| format!("{step}, and replay that without a model"))];
        }
        if !self.plan.is_rearranged() && self.golden_module().as_ref() == Some(&module.name) {
            return vec![operators(Runs::Both, &module.recorded_name, (step, step), false).into()];
        }
        // The runs divide a layer into other modules, and their requests are known only from their start.
        let target = self.block().map_or(&module.name, |block| &block.name);
        let Some(golden) = self.finding.pair.and_then(|pair| self.plan.golden_block(pair)) else { return Vec::new() };
        vec![
            operators(Runs::Target, target, (0, step), false).into(),
            operators(Runs::Golden, &golden, (0, self.last_golden_step()), false).into(),
        ]
    }

    fn last_golden_step(&self) -> u64 {
        let rows = self.alignment.rows(self.step.rank, self.step.step).map_or(&[][..], |rows| rows.rows(Unit::Token));
        let golden = rows.iter().flatten().filter_map(|&token| self.alignment.pairing().golden(token));
        golden.map(|(_, row)| row.step.number).max().unwrap_or(self.step.step)
    }
}
