//! Hides the keys of dictionaries, which are part of a slot's name and may be a user's text.

use std::hash::{BuildHasher, RandomState};
use std::path::PathBuf;
use std::sync::{Arc, LazyLock};

use probe_core::dump::{Bytes, Dump, Source, Step};
use probe_core::error::Result;
use probe_core::value::{Blob, Name};

/// What the fields of models and engines are made of. A slot's meaning is read from these, so they must stay.
const FIELD_WORDS: &str = "all allowed attention attentions attn audio block blocks cache chosen cos decoder draft rows verified embedding \
    embeddings embeds encoder expert features greedy hidden id ids image index indices input inputs k key kv labels \
    last len lens loc logits logprobs loss mapping mask max metadata min next no num out output outputs p past \
    penalties pooler pos position positions query req router sampled sampling scale seq sentence sin slot start state \
    states table tables taken temperature tensor tensors text token tokens top topk type value values vision weight \
    weights";
/// After these comes a name from the program: an argument's, or a parameter's.
const OF_THE_PROGRAM: [&str; 3] = ["kwargs", "parameters", "grad_parameters"];
/// A place in a list. A larger number may be an id.
const LARGEST_PLACE: u32 = 255;

/// It is new in each process, so that nobody can try out texts against a report.
static SECRET: LazyLock<RandomState> = LazyLock::new(RandomState::new);

fn hidden(slot: &str) -> Name {
    let open = if OF_THE_PROGRAM.contains(&slot.split('.').next().unwrap_or_default()) { 2 } else { 1 };
    let word = |word: &str| {
        let is_plain = word.parse::<u32>().is_ok_and(|number| number <= LARGEST_PLACE)
            || FIELD_WORDS.split(' ').any(|known| known == word);
        if is_plain { word.to_owned() } else { format!("<{:08x}>", SECRET.hash_one(word) as u32) }
    };
    let part = |(index, part): (usize, &str)| match index < open {
        true => part.to_owned(),
        false => part.split('_').map(word).collect::<Vec<_>>().join("_"),
    };
    slot.split('.').enumerate().map(part).collect::<Vec<_>>().join(".").into()
}

struct WithoutKeys(Arc<dyn Source>);

impl Source for WithoutKeys {
    fn step(&self, number: u64) -> Result<Step> {
        let mut step = self.0.step(number)?;
        let slots = step.calls.iter_mut().flat_map(|call| call.inputs.iter_mut().chain(&mut call.outputs));
        slots.for_each(|slot| slot.name = hidden(slot.name.as_str()));
        Ok(step)
    }

    fn bytes(&self, blob: &Blob) -> Result<Bytes<'_>> {
        self.0.bytes(blob)
    }

    fn short_files(&self) -> Vec<PathBuf> {
        self.0.short_files()
    }
}

/// Equal keys stay equal, in all dumps of this process.
pub fn hide(dump: &mut Dump) {
    dump.ranks.iter_mut().for_each(|rank| rank.source = Arc::new(WithoutKeys(rank.source.clone())));
}
