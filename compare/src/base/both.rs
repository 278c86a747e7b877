//! The two runs of a comparison, and something that each of them has.

use std::fmt;
use std::ops::{Index, IndexMut};

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Run {
    /// The run under suspicion.
    Target,
    /// The run that is trusted.
    Golden,
}

impl Run {
    pub const BOTH: [Self; 2] = [Self::Target, Self::Golden];

    pub fn other(self) -> Self {
        match self {
            Self::Target => Self::Golden,
            Self::Golden => Self::Target,
        }
    }
}

impl fmt::Display for Run {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Target => "the target",
            Self::Golden => "the golden run",
        })
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Both<T> {
    pub target: T,
    pub golden: T,
}

impl<T> Both<T> {
    pub fn new(target: T, golden: T) -> Self {
        Self { target, golden }
    }

    pub fn from_fn(mut make: impl FnMut(Run) -> T) -> Self {
        Self { target: make(Run::Target), golden: make(Run::Golden) }
    }

    pub fn map<U>(self, mut convert: impl FnMut(T) -> U) -> Both<U> {
        Both { target: convert(self.target), golden: convert(self.golden) }
    }

    pub fn as_ref(&self) -> Both<&T> {
        Both { target: &self.target, golden: &self.golden }
    }

    pub fn any(self, test: impl FnMut(T) -> bool) -> bool {
        self.into_iter().any(test)
    }

    pub fn all(self, test: impl FnMut(T) -> bool) -> bool {
        self.into_iter().all(test)
    }

    pub fn are_equal(&self) -> bool
    where
        T: PartialEq,
    {
        self.target == self.golden
    }
}

impl<T> Both<Option<T>> {
    /// `None` unless each run has one.
    pub fn complete(self) -> Option<Both<T>> {
        Some(Both { target: self.target?, golden: self.golden? })
    }

    /// The target's, or else the golden run's.
    pub fn either(self) -> Option<T> {
        self.target.or(self.golden)
    }
}

impl<T, E> Both<Result<T, E>> {
    pub fn transpose(self) -> Result<Both<T>, E> {
        Ok(Both { target: self.target?, golden: self.golden? })
    }
}

impl<T> IntoIterator for Both<T> {
    type Item = T;
    type IntoIter = std::array::IntoIter<T, 2>;

    fn into_iter(self) -> Self::IntoIter {
        [self.target, self.golden].into_iter()
    }
}

impl<T> Index<Run> for Both<T> {
    type Output = T;

    fn index(&self, run: Run) -> &T {
        match run {
            Run::Target => &self.target,
            Run::Golden => &self.golden,
        }
    }
}

impl<T> IndexMut<Run> for Both<T> {
    fn index_mut(&mut self, run: Run) -> &mut T {
        match run {
            Run::Target => &mut self.target,
            Run::Golden => &mut self.golden,
        }
    }
}
