//! The settings in which two runs differ.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use probe_core::dump::Dump;
use serde::Serialize;

use crate::base::Both;
use crate::base::words::grouped;
use crate::semantics::runs;

const MOST_IN_A_SENTENCE: usize = 16;

#[derive(Clone, Debug, Serialize)]
pub struct SettingDifference {
    pub name: String,
    pub target: Option<String>,
    pub golden: Option<String>,
}

impl SettingDifference {
    pub fn between(Both { target, golden }: Both<&BTreeMap<String, String>>) -> Vec<Self> {
        let names: BTreeSet<&String> = target.keys().chain(golden.keys()).collect();
        let describe = |name: &String| Self {
            name: name.clone(),
            target: target.get(name).cloned(),
            golden: golden.get(name).cloned(),
        };
        names.into_iter().map(describe).filter(|setting| setting.target != setting.golden).collect()
    }

    pub(super) fn of_dumps(dumps: Both<&Dump>) -> Vec<Self> {
        // A replay is meant to run elsewhere and otherwise.
        if runs::is_replay(dumps.golden) {
            return Vec::new();
        }
        Self::between(runs::comparable_settings(dumps).as_ref())
    }
}

impl fmt::Display for SettingDifference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [target, golden] = [&self.target, &self.golden].map(|value| value.as_deref().unwrap_or("unset"));
        write!(f, "{} is {target} against {golden}", self.name)
    }
}

pub fn settings_sentence(settings: &[SettingDifference]) -> Option<String> {
    let mut listed: Vec<String> = settings.iter().take(MOST_IN_A_SENTENCE).map(ToString::to_string).collect();
    if settings.len() > MOST_IN_A_SENTENCE {
        listed.push(format!("--json lists {} more", grouped((settings.len() - MOST_IN_A_SENTENCE) as u64)));
    }
    (!listed.is_empty()).then(|| format!("Settings that differ: {}.", listed.join("; ")))
}
