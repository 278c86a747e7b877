//! What the page of `probe diagnose` has beside a comparison's, or in the place of one.

use std::collections::BTreeMap;

use probe_compare::report::Report;
use probe_compare::report::diagnosis::Entry;
use probe_compare::report::texts::Texts;

use crate::overview::Overview;
use crate::page::assemble;

#[derive(Clone)]
pub struct Diagnosis {
    pub stages: Vec<Entry>,
    /// The servers' answers.
    pub texts: Option<Texts>,
}

/// For a diagnosis that has compared no tensor.
pub fn html_without_dumps(report: &Report, evidence: Vec<(&'static str, String)>, diagnosis: Diagnosis) -> String {
    assemble(&Overview::without_dumps(report, evidence, diagnosis), Some(&BTreeMap::new()))
}
