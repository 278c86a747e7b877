//! Notices when an engine stops accepting its drafts, which is often the first sign of a damaged cache or drafter.

use crate::format::alarm::Cause;

/// Acceptance is counted in windows of this many drafts.
const WINDOW: u64 = 256;
/// The usual acceptance is a mean over about this many windows, and counts once there are two.
const WINDOWS_REMEMBERED: u32 = 16;
/// A window with less than this share of the usual acceptance is a collapse.
const COLLAPSE: f64 = 0.2;

#[derive(Default)]
pub(super) struct Acceptance {
    drafts: u64,
    accepted: u64,
    usual: f64,
    windows: u32,
    has_collapsed: bool,
}

impl Acceptance {
    /// One collapse gives one alarm, however long it lasts.
    pub fn add(&mut self, drafts: u64, accepted: u64) -> Option<Cause> {
        (self.drafts, self.accepted) = (self.drafts.saturating_add(drafts), self.accepted + accepted);
        if self.drafts < WINDOW {
            return None;
        }
        let lately = std::mem::take(&mut self.accepted) as f64 / std::mem::take(&mut self.drafts) as f64;
        // Where few drafts were ever accepted, a window with none is chance.
        let is_collapse = self.windows >= 2 && self.usual > COLLAPSE && lately < COLLAPSE * self.usual;
        if !is_collapse {
            self.windows = (self.windows + 1).min(WINDOWS_REMEMBERED);
            self.usual += (lately - self.usual) / f64::from(self.windows);
        }
        let is_new = is_collapse && !self.has_collapsed;
        self.has_collapsed = is_collapse;
        is_new.then_some(Cause::DraftsRejected { lately, before: self.usual })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn alarms(accepted_of_ten: &[u64]) -> Vec<Cause> {
        let mut acceptance = Acceptance::default();
        let steps = accepted_of_ten.iter().flat_map(|&accepted| [accepted; 104]);
        steps.filter_map(|accepted| acceptance.add(10, accepted)).collect()
    }

    #[test]
    fn a_collapse_is_told_once_and_a_drift_is_not() {
        assert!(matches!(alarms(&[7, 0, 0, 0])[..], [Cause::DraftsRejected { lately: 0.0, before }] if before > 0.69));
        assert_eq!(alarms(&[7, 0, 7, 0]).len(), 2);
        assert_eq!(alarms(&[7, 3, 8, 2]), []);
        assert_eq!(alarms(&[1, 0, 1, 0]), []);
    }
}
