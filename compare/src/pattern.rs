//! Patterns for module paths and op names, read as the recorder's `modules` filter reads them.

use wildmatch::WildMatch;

/// `*` and `?` are wildcards. A pattern may leave out the start of a path.
#[derive(Clone, Debug)]
pub struct Pattern {
    text: String,
    inside: WildMatch,
    itself: WildMatch,
}

impl Pattern {
    pub fn new(text: &str) -> Self {
        let [inside, itself] = [".*", ""].map(|tail| WildMatch::new(&format!("*.{text}{tail}")));
        Self { text: text.to_owned(), inside, itself }
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    /// Whether the path matches, or lies inside what does.
    pub fn covers(&self, path: &str) -> bool {
        self.inside.matches(&format!(".{path}."))
    }

    pub fn names(&self, path: &str) -> bool {
        self.itself.matches(&format!(".{path}"))
    }
}
