//! How fast a dump grows, and when it must stop.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use bytesize::ByteSize;

use super::{QUOTA_IS_WRITTEN, say};
use crate::disk::free_bytes;

/// The program and its logs need the disk too. They are left this much, or a tenth of what was free at the start.
const MOST_LEFT_FREE: u64 = 1 << 30;
/// Other ranks and programs write too, so the disk is asked again after this share of what is left free.
const ASKED_EVERY: u64 = 64;
/// A first step that is smaller is no news.
const LARGE_STEP: u64 = 16_000_000;

pub(super) struct Growth {
    folder: PathBuf,
    quota: Option<u64>,
    left_free: u64,
    /// The size of the dump at which the disk is asked again.
    next_check: u64,
    first_step: FirstStep,
}

enum FirstStep {
    Awaited,
    Running { step: u64, began_at: u64, tokens: usize },
    Told,
}

impl Growth {
    /// Of the ranks of a run, only the one that `tells` says how fast it grows.
    pub fn new(folder: &Path, quota: Option<u64>, tells: bool) -> Self {
        let left_free = (free_bytes(folder).unwrap_or(0) / 10).min(MOST_LEFT_FREE);
        let first_step = if tells { FirstStep::Awaited } else { FirstStep::Told };
        Self { folder: folder.to_owned(), quota, left_free, next_check: 0, first_step }
    }

    /// Why a dump of `written` bytes must not take `more`, if so.
    pub fn reason_to_stop(&mut self, written: u64, more: u64) -> Option<String> {
        if let Some(quota) = self.quota.filter(|&quota| written >= quota) {
            return Some(format!("{QUOTA_IS_WRITTEN} of {quota} bytes"));
        }
        if written + more < self.next_check {
            return None;
        }
        let free = free_bytes(&self.folder).ok()?;
        if free.saturating_sub(more) < self.left_free {
            let (folder, free) = (self.folder.display(), ByteSize(free).display().si());
            return Some(format!("the disk of {folder} is nearly full, with {free} left"));
        }
        self.next_check = written + self.left_free / ASKED_EVERY;
        None
    }

    /// Whether it still has to say how large the first step was.
    pub fn counts_tokens(&self) -> bool {
        !matches!(self.first_step, FirstStep::Told)
    }

    /// For each record of a step, with the tokens of the forward pass that it begins.
    pub fn see(&mut self, own_step: u64, written: u64, new_tokens: usize) {
        match &mut self.first_step {
            FirstStep::Awaited => {
                self.first_step = FirstStep::Running { step: own_step, began_at: written, tokens: new_tokens };
            }
            FirstStep::Running { step, tokens, .. } if *step == own_step => *tokens += new_tokens,
            &mut FirstStep::Running { began_at, tokens, .. } => {
                self.tell(written - began_at, tokens, written);
                self.first_step = FirstStep::Told;
            }
            FirstStep::Told => {}
        }
    }

    fn tell(&self, bytes: u64, tokens: usize, written: u64) {
        // A program may make many recordings.
        static IS_TOLD: AtomicBool = AtomicBool::new(false);
        if bytes < LARGE_STEP || IS_TOLD.swap(true, Ordering::Relaxed) {
            return;
        }
        let on_disk = free_bytes(&self.folder).unwrap_or(u64::MAX).saturating_sub(self.left_free);
        let room = self.quota.map_or(on_disk, |quota| on_disk.min(quota.saturating_sub(written)));
        let of_tokens = if tokens > 1 { format!(" for its {tokens} tokens") } else { String::new() };
        say(&format!(
            "the first step took {}{of_tokens}, and there is room for {} more like it; `--layers-only` and `--task statistics` keep less",
            ByteSize(bytes).display().si(),
            room / bytes
        ));
    }
}
