//! What a diagnosis does, told on standard error as it goes and kept for its report.

use std::time::Instant;

use probe_compare::base::words::shell_word;
use probe_compare::judge::Verdict;
use probe_compare::report::Report;
use probe_compare::report::diagnosis::{Entry, Stage};

use super::secrets::Secrets;
use crate::terminal::{self, BOLD, PLAIN, QUIET};

pub struct Journal {
    pub entries: Vec<Entry>,
    pub secrets: Secrets,
    stage: Option<Stage>,
    began: Instant,
}

impl Journal {
    pub fn new(secrets: Secrets) -> Self {
        Self { entries: Vec::new(), secrets, stage: None, began: Instant::now() }
    }

    /// A stage is not gone back to, although a later one may have to start a server again.
    pub fn begin(&mut self, stage: Stage) {
        if self.stage < Some(stage) {
            self.stage = Some(stage);
            terminal::tell(BOLD, stage.title());
        }
    }

    /// `line` is for a shell.
    pub fn command(&mut self, line: &str) {
        let line = self.secrets.hide(line);
        terminal::tell(QUIET, &format!("  $ {line}"));
        self.add(line, true);
    }

    pub fn say(&mut self, text: &str) {
        let text = self.secrets.hide(text);
        terminal::tell(PLAIN, &format!("  {text}"));
        self.add(text, false);
    }

    /// A divergence is told in full at the end.
    pub fn say_briefly(&mut self, report: &Report) {
        match (&report.first_divergence, report.verdict) {
            (Some(divergence), _) => self.say(&format!("It diverges in {}.", divergence.place.name())),
            (None, Verdict::Match) => self.say("It matches."),
            (None, _) => self.say(&format!("It is {}", report.summary)),
        }
    }

    fn add(&mut self, text: String, is_command: bool) {
        let (stage, seconds) = (self.stage.unwrap_or(Stage::Settings), self.began.elapsed().as_secs());
        self.entries.push(Entry { stage, seconds, is_command, text });
    }
}

/// One of our own commands, as it would be typed.
pub fn typed(words: &[String]) -> String {
    let typed = |word: &String| match word.split_once('=').filter(|(flag, _)| flag.starts_with("--")) {
        Some((flag, value)) if value.starts_with('-') => format!("{flag}={}", shell_word(value)),
        Some((flag, value)) => format!("{flag} {}", shell_word(value)),
        None => shell_word(word).into_owned(),
    };
    format!("probe {}", words.iter().map(typed).collect::<Vec<_>>().join(" "))
}
