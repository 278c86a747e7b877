//! Patterns for module paths and op names. The recorder's filter and every command read them this way.

use std::fmt::Display;

/// `*` and `?` are wildcards, and `[0-3]` is one of these characters. A pattern may leave out the start of a path.
#[derive(Clone, Debug)]
pub struct Pattern {
    text: String,
    inside: Vec<glob::Pattern>,
    itself: Vec<glob::Pattern>,
}

/// A name may hold brackets of its own, so they are read both as a set of characters and as they stand.
fn readings(text: &str) -> Vec<glob::Pattern> {
    let mut characters: Vec<char> = text.chars().collect();
    characters.dedup_by(|a, b| *a == '*' && *b == '*');
    let text = String::from_iter(characters);
    [text.replace('[', "[[]"), text].iter().filter_map(|reading| glob::Pattern::new(reading).ok()).collect()
}

impl Pattern {
    pub fn new(text: &str) -> Self {
        Self { text: text.to_owned(), inside: readings(&format!("*.{text}.*")), itself: readings(&format!("*.{text}")) }
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    /// Whether the path matches, or lies inside what does.
    pub fn covers(&self, path: impl Display) -> bool {
        let path = format!(".{path}.");
        self.inside.iter().any(|reading| reading.matches(&path))
    }

    pub fn names(&self, path: impl Display) -> bool {
        let path = format!(".{path}");
        self.itself.iter().any(|reading| reading.matches(&path))
    }
}

#[cfg(test)]
mod tests {
    use super::Pattern;

    #[test]
    fn wildcards_sets_and_plain_brackets() {
        let covers = |pattern: &str, path: &str| Pattern::new(pattern).covers(path);
        assert!(covers("layers.[0-3]", "model.layers.2.mlp") && !covers("layers.[0-3]", "model.layers.12"));
        assert!(covers("x[0]", "x[0]") && covers("x[", "x[") && covers("**.mlp", "layers.7.mlp.up"));
        assert!(!covers("ayers", "layers") && !Pattern::new("layers").names("layers.7"));
    }
}
