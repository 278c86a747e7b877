//! Counts an engine's steps, and turns its recording on and off as `probe control` asks.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use serde::Deserialize;

const POLL: Duration = Duration::from_millis(100);

#[derive(Clone, Deserialize)]
pub struct Command {
    pub on: bool,
    /// How many more steps are to be recorded.
    steps: Option<u64>,
    pub request: Option<Arc<str>>,
}

impl Command {
    pub const ON: Self = Self { on: true, steps: None, request: None };
}

/// `control.json`.
#[derive(Deserialize)]
struct Message {
    id: String,
    #[serde(flatten)]
    command: Command,
}

struct State {
    command: Command,
    next_step: u64,
    last_recorded: Option<u64>,
}

pub struct Switch(Mutex<State>);

impl Switch {
    pub fn new(command: Command) -> Arc<Self> {
        Arc::new(Self(Mutex::new(State { command, next_step: 0, last_recorded: None })))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn set_on(&self, on: bool) {
        self.state().command.on = on;
    }

    /// Returns the step's number, and the command if that has it recorded.
    pub fn next_step(&self) -> (u64, Option<Command>) {
        let mut state = self.state();
        state.next_step += 1;
        (state.next_step - 1, Some(state.command.clone()).filter(|command| command.on && command.steps != Some(0)))
    }

    pub fn count_recorded(&self, step: u64) {
        let mut state = self.state();
        state.command.steps = state.command.steps.map(|left| left.saturating_sub(1));
        state.last_recorded = state.last_recorded.max(Some(step));
    }

    pub fn take_last_recorded(&self) -> Option<u64> {
        self.state().last_recorded.take()
    }

    /// A thread watches the dump's folder for as long as the switch lives. Each process switches at its own next step.
    pub fn obey_commands_in(switch: &Arc<Self>, root: &Path) {
        let (switch, root) = (Arc::downgrade(switch), PathBuf::from(root));
        let watch = move || {
            let mut obeyed = None;
            while let Some(switch) = switch.upgrade() {
                let text = std::fs::read(root.join("control.json")).unwrap_or_default();
                if let Ok(Message { id, command }) = serde_json::from_slice(&text)
                    && let Ok(id) = id.parse::<i128>()
                    && obeyed.replace(id) != Some(id)
                {
                    let step = {
                        let mut state = switch.state();
                        state.command = command;
                        state.next_step
                    };
                    // Without an answer, `probe control` says that none has come.
                    let _ = std::fs::write(root.join(format!("control-{id}.step")), step.to_string());
                }
                drop(switch);
                std::thread::sleep(POLL);
            }
        };
        if let Err(cause) = std::thread::Builder::new().name("probe-switch".into()).spawn(watch) {
            crate::recorder::say(&format!("`probe control` will not be heard: {cause}"));
        }
    }
}
