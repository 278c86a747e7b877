//! The user's own limits, by name.

use std::str::FromStr;

use probe_core::value::Name;

use crate::measure::step::MeasuredStep;
use probe_core::pattern::Pattern;

/// A limit on the relative L2 error, which takes the place of the judge's own rule for the names that it covers.
#[derive(Clone, Debug)]
pub struct Threshold {
    pattern: Pattern,
    pub limit: f64,
}

impl Threshold {
    pub fn pattern(&self) -> &str {
        self.pattern.text()
    }

    pub fn covers_path(&self, path: &Name) -> bool {
        self.pattern.covers(path)
    }

    pub fn covers(&self, step: &MeasuredStep, call: u32) -> bool {
        let module = step
            .module_of(call)
            .is_some_and(|module| self.covers_path(&module.name) || self.covers_path(&module.recorded_name));
        module || self.covers_path(&step.calls[call as usize].name)
    }
}

impl FromStr for Threshold {
    type Err = String;

    /// `PATTERN=LIMIT`, or a bare limit for every name.
    fn from_str(text: &str) -> Result<Self, String> {
        let (pattern, number) = text.rsplit_once('=').unwrap_or(("*", text));
        let limit = match number.trim().strip_suffix('%') {
            Some(percent) => percent.parse::<f64>().map(|percent| percent / 100.0),
            None => number.trim().parse(),
        };
        match limit {
            Ok(limit) if limit >= 0.0 && !pattern.is_empty() => Ok(Self { pattern: Pattern::new(pattern), limit }),
            _ => Err("expected a relative error such as 0.02 or 2%, alone or as PATTERN=2%".into()),
        }
    }
}
