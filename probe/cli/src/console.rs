//! Where a command's answer goes: to the terminal, or back to a caller in Python.

use anyhow::Result;

use crate::terminal::Page;

#[derive(Default)]
pub struct Answer {
    pub json: String,
    /// What the command prints, without colour.
    pub text: String,
}

pub(crate) enum Console<'a> {
    Terminal,
    Caller(&'a mut Answer),
}

impl Console<'_> {
    pub fn show(self, page: &Page, result: &impl serde::Serialize) -> Result<()> {
        match self {
            Self::Terminal => page.print(),
            Self::Caller(answer) => {
                *answer = Answer { json: serde_json::to_string(result)?, text: page.without_colour() };
                Ok(())
            }
        }
    }
}
