//! Reads a note: the few small tensors that the recorder makes for the watch. `docs/format.md` lists them.

use crate::value::{Layout, Name, Value};

/// The names of the notes.
pub const LEDGER: &str = "ledger";
pub const CHOICES: &str = "choices";
pub const PROMPTS: &str = "prompts";
pub const ADAPTERS: &str = "adapters";
pub const ROWS_WITH_LOGITS: &str = "rows_with_logits";

/// A tensor's layout and its elements.
pub type Elements<'a> = (&'a Layout, &'a [u8]);

pub struct Note<'a> {
    pub name: &'a Name,
    /// A tensor whose elements were lost is not listed.
    pub slots: Vec<(&'a Name, Value<Elements<'a>>)>,
}

impl Note<'_> {
    fn slot(&self, field: &str) -> Option<&Value<Elements<'_>>> {
        let found = self.slots.iter().find(|(name, _)| name.as_str().strip_prefix("output.") == Some(field));
        found.map(|(_, value)| value)
    }

    pub(super) fn has(&self, field: &str) -> bool {
        self.slot(field).is_some_and(|value| !matches!(value, Value::None))
    }

    pub(super) fn integer(&self, field: &str) -> Option<i64> {
        if let Value::Int(integer) = self.slot(field)? { Some(*integer) } else { None }
    }

    pub(super) fn integers(&self, field: &str) -> Option<Vec<i64>> {
        let &(layout, bytes) = self.slot(field)?.tensor().filter(|(layout, _)| layout.dtype.is_integer())?;
        Some((0..layout.elements()).map(|index| layout.dtype.integer_at(bytes, index) as i64).collect())
    }

    pub(super) fn floats(&self, field: &str) -> Option<Vec<f64>> {
        let &(layout, bytes) = self.slot(field)?.tensor().filter(|(layout, _)| layout.dtype.is_float())?;
        Some(layout.dtype.decoded(bytes))
    }

    /// They are stored as one tensor of bytes, with a zero between them.
    pub fn names(&self, field: &str) -> Option<Vec<Name>> {
        let (_, bytes) = self.slot(field)?.tensor()?;
        Some(String::from_utf8_lossy(bytes).split('\0').map(Name::from).collect())
    }
}
