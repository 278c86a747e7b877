//! The stages of `probe diagnose`, as its JSON and its report have them.

use std::fmt;
use std::str::FromStr;

use serde::Serialize;

/// From the cheap to the costly.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Stage {
    Settings,
    Answers,
    Place,
    Cause,
}

const NAMES: [(Stage, &str, &str); 4] = [
    (Stage::Settings, "settings", "Settings"),
    (Stage::Answers, "answers", "Answers"),
    (Stage::Place, "place", "The place"),
    (Stage::Cause, "cause", "The cause"),
];

/// One thing that was run or found.
#[derive(Clone, Debug, Serialize)]
pub struct Entry {
    pub stage: Stage,
    /// Since the diagnosis began.
    pub seconds: u64,
    /// Otherwise the text is a sentence.
    pub is_command: bool,
    pub text: String,
}

impl Stage {
    pub fn title(self) -> &'static str {
        NAMES[self as usize].2
    }
}

impl fmt::Display for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(NAMES[*self as usize].1)
    }
}

impl FromStr for Stage {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let named = NAMES.iter().find(|(_, name, _)| *name == text);
        named.map(|(stage, ..)| *stage).ok_or("choose from settings, answers, place, cause")
    }
}
