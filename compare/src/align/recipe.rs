//! How a value of the target is made from values of the golden run, and the mapping file that lists such recipes.

use std::collections::BTreeMap;
use std::fmt;
use std::num::NonZeroU16;
use std::path::Path as FilePath;

use crate::base::{Error, Result, text_file};
use crate::semantics::paths::{LayerPattern, Path};

const NOTHING: &str = "nothing";

/// How the golden ranks that hold a value make up the whole of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Join {
    /// The rank that stands where the target's does, if there are as many; or else the first.
    Own,
    /// Counted among those that hold it.
    Rank(usize),
    Split,
    Sum,
}

/// What each rank of the target holds of the whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Share {
    All,
    Shard,
    /// A term of a sum over ranks.
    Partial,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Recipe {
    /// Side by side. With none, the value is not compared at all.
    pub terms: Vec<LayerPattern>,
    pub join: Join,
    /// The widths of the parts that a lone term was fused from. Ranks split each part by itself.
    pub sections: Vec<usize>,
    /// Only this part.
    pub pick: Option<usize>,
    pub share: Share,
    /// The golden value holds its parts head by head, for this many heads on each rank. 1 if it does not.
    pub heads: usize,
    /// This many ranks of the target hold the same shard of k and v.
    pub copies: usize,
    pub rotated: Option<Rotated>,
    pub reordered: Option<Reordered>,
}

/// One kind of rope turns neighbouring channels together, and the other turns each with its like in the second half of
/// the head. A model that is ported from one to the other has the channels of q and k in another order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Reordered {
    pub head_width: usize,
    /// It is the target that has the neighbours, and not the golden run.
    pub into_neighbours: bool,
}

impl Reordered {
    /// Puts golden heads in the target's order. Each element has `size` bytes.
    pub fn apply(self, heads: &mut [u8], size: usize) {
        for head in heads.chunks_exact_mut(self.head_width * size) {
            let before = head.to_vec();
            for as_neighbour in 0..self.head_width {
                let in_halves = as_neighbour % 2 * (self.head_width / 2) + as_neighbour / 2;
                let (from, to) =
                    if self.into_neighbours { (in_halves, as_neighbour) } else { (as_neighbour, in_halves) };
                head[to * size..][..size].copy_from_slice(&before[from * size..][..size]);
            }
        }
    }
}

/// The golden tables by which a value is rotated.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Rotated {
    pub head_width: usize,
    pub cosines: LayerPattern,
    pub sines: LayerPattern,
}

impl Recipe {
    pub fn of(terms: Vec<LayerPattern>) -> Self {
        Self {
            terms,
            join: Join::Own,
            sections: Vec::new(),
            pick: None,
            share: Share::All,
            heads: 1,
            copies: 1,
            rotated: None,
            reordered: None,
        }
    }

    fn parse(text: &str) -> Option<Self> {
        if text.trim() == NOTHING {
            return Some(Self::of(Vec::new()));
        }
        let mut clauses = text.split(';').map(str::trim);
        let mut recipe =
            Self::of(clauses.next()?.split(" + ").map(|term| LayerPattern::parse(term.trim())).collect::<Option<_>>()?);
        for clause in clauses {
            match clause.split_whitespace().collect::<Vec<_>>()[..] {
                ["split"] => recipe.join = Join::Split,
                ["summed"] => recipe.join = Join::Sum,
                ["rank", number] => recipe.join = Join::Rank(number.parse().ok()?),
                ["parts", ref widths @ ..] => {
                    recipe.sections = widths
                        .iter()
                        .map(|width| width.parse::<u32>().ok().map(|w| w as usize))
                        .collect::<Option<_>>()?
                }
                ["take", part] => recipe.pick = Some(part.parse().ok()?),
                ["heads", count] => recipe.heads = count.parse::<NonZeroU16>().ok()?.get().into(),
                ["copies", count] => recipe.copies = count.parse::<NonZeroU16>().ok()?.get().into(),
                ["rotated", head_width, cosines, sines] => {
                    recipe.rotated = Some(Rotated {
                        head_width: head_width.parse::<NonZeroU16>().ok()?.get().into(),
                        cosines: LayerPattern::parse(cosines)?,
                        sines: LayerPattern::parse(sines)?,
                    });
                }
                [order @ ("neighbours" | "halves"), head_width] => {
                    let head_width = head_width.parse::<NonZeroU16>().ok().filter(|it| it.get().is_multiple_of(2))?;
                    let into_neighbours = matches!(order, "neighbours");
                    recipe.reordered = Some(Reordered { head_width: head_width.get().into(), into_neighbours });
                }
                ["shard"] => recipe.share = Share::Shard,
                ["partial"] => recipe.share = Share::Partial,
                _ => return None,
            }
        }
        Some(recipe)
    }
}

impl fmt::Display for Recipe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.terms.is_empty() {
            return f.write_str(NOTHING);
        }
        f.write_str(&self.terms.iter().map(LayerPattern::to_string).collect::<Vec<_>>().join(" + "))?;
        match self.join {
            Join::Own => {}
            Join::Rank(number) => write!(f, "; rank {number}")?,
            Join::Split => f.write_str("; split")?,
            Join::Sum => f.write_str("; summed")?,
        }
        if !self.sections.is_empty() {
            write!(f, "; parts {}", self.sections.iter().map(usize::to_string).collect::<Vec<_>>().join(" "))?;
        }
        self.pick.iter().try_for_each(|part| write!(f, "; take {part}"))?;
        for (word, count) in [("heads", self.heads), ("copies", self.copies)] {
            if count > 1 {
                write!(f, "; {word} {count}")?;
            }
        }
        if let Some(Rotated { head_width, cosines, sines }) = &self.rotated {
            write!(f, "; rotated {head_width} {cosines} {sines}")?;
        }
        if let Some(Reordered { head_width, into_neighbours }) = self.reordered {
            write!(f, "; {} {head_width}", if into_neighbours { "neighbours" } else { "halves" })?;
        }
        f.write_str(match self.share {
            Share::All => "",
            Share::Shard => "; shard",
            Share::Partial => "; partial",
        })
    }
}

/// By the target's names and patterns. A value with no recipe is not compared, unless an earlier one has its bytes.
#[derive(Clone, Debug, Default)]
pub struct Mapping(pub(crate) BTreeMap<String, Option<Recipe>>);

/// Stages of a pipeline may use one name for different things.
pub(crate) fn staged(stage: usize, name: &str) -> String {
    if stage == 0 { name.into() } else { format!("stage{stage}/{name}") }
}

impl Mapping {
    pub(crate) fn read(path: &FilePath) -> Result<Self> {
        let lines: BTreeMap<String, Option<String>> =
            text_file::read(path, "lines of `\"target value\": \"golden value\"`")?;
        let parse = |(name, text): (String, Option<String>)| {
            let wrong = || {
                Error::Request(format!(
                    "{}: the line for {name:?} is no recipe; --write-mapping shows how they look",
                    path.display()
                ))
            };
            let recipe = text.map(|text| Recipe::parse(&text).ok_or_else(wrong)).transpose()?;
            Ok((name, recipe))
        };
        Ok(Self(lines.into_iter().map(parse).collect::<Result<_>>()?))
    }

    pub fn to_yaml(&self) -> String {
        let line = |(name, recipe): (&String, &Option<Recipe>)| {
            format!("{}: {}\n", serde_json::json!(name), serde_json::json!(recipe.as_ref().map(Recipe::to_string)))
        };
        super::mapping_file::with_heading(&self.0.iter().map(line).collect::<String>())
    }

    /// The names that an entry for this value may go by, the most specific first.
    pub(crate) fn keys(stage: usize, path: &Path) -> [String; 2] {
        let name = path.to_string();
        [if path.layer.is_none() { staged(stage, &name) } else { name }, path.seen_from(path.layer).to_string()]
    }

    pub(crate) fn entry(&self, stage: usize, path: &Path) -> Option<Option<&Recipe>> {
        Self::keys(stage, path)
            .iter()
            .take(1 + usize::from(path.layer.is_some()))
            .find_map(|key| self.0.get(key))
            .map(Option::as_ref)
    }

    /// The entries that are more than a value's own name.
    pub(crate) fn surprises(&self) -> impl Iterator<Item = (&String, &Recipe)> {
        self.0
            .iter()
            .filter_map(|(name, recipe)| Some((name, recipe.as_ref()?)))
            .filter(|(name, recipe)| !recipe.terms.is_empty() && **name != recipe.to_string())
    }
}
