//! What a call is a call of. Its names are read here once, and later stages go by the facts that come of them.

use std::hash::{BuildHasher, Hash};

use probe_core::format::record::{CallKind, Site};
use probe_core::value::Name;
use rustc_hash::FxBuildHasher;
use serde::{Deserialize, Serialize};

use super::roles::{self, Role};
use super::{denoising, paths, rope, sampling, slots};

/// Stands for a name where only equality matters.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Key(u64);

impl Key {
    pub fn of(parts: impl Hash) -> Self {
        Self(FxBuildHasher.hash_one(parts))
    }

    pub fn with(self, part: impl Hash) -> Self {
        Self::of((self, part))
    }
}

/// Where a module lies in its model. Modules of two runs that stand for each other have the same address.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Address(pub(super) Name);

impl Address {
    /// This address, then that of the module around it, and so on out to the root.
    pub fn outwards(&self) -> impl Iterator<Item = Self> + '_ {
        paths::outwards(self.0.as_str()).map(|path| Self(path.into()))
    }

    pub fn is_inside(&self, outer: &Self) -> bool {
        paths::inside(self.0.as_str(), outer.0.as_str()) != self.0.as_str()
    }

    /// Whether it lies in one of a list of modules inside `outer`, as an expert does.
    pub fn is_listed_in(&self, outer: &Self) -> bool {
        paths::layer_of(paths::inside(self.0.as_str(), outer.0.as_str())).is_some()
    }
}

/// One of a stack of layers.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Block {
    /// As its own run calls it.
    pub name: Name,
    pub number: u32,
}

impl Block {
    pub(super) fn of_path(path: &str) -> Option<Self> {
        Some(Self { name: paths::layer_of(path)?.into(), number: paths::layer_number(path)? })
    }
}

/// What a call is in the dump for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Purpose {
    /// The model's own work, or a value that the program saved.
    Work,
    /// The recorder's notes on the sampler, which are judged apart.
    SamplerNotes,
    /// For each beam of the next step, the beam that it goes on from.
    BeamParents,
    /// The experts that each token was sent to inside a fused kernel.
    Routing,
    /// A pooled vector for each text.
    Embeddings,
    /// One step of a diffusion model's scheduler.
    Scheduler,
    /// What a diffusion program has drawn at random.
    Noise,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Callee {
    pub kind: CallKind,
    /// These two are for printing.
    pub name: Name,
    pub class: Name,
    pub address: Address,
    /// The same for calls that pair by name.
    pub key: Key,
    /// The same for the same module in every block.
    pub(super) kernel: Key,
    pub block: Option<Block>,
    /// It is that block, and not a part of it.
    pub is_block: bool,
    pub purpose: Purpose,
    /// It applies a rotary position embedding, or makes the tables for one.
    pub rotates: bool,
    /// The role that its recorder states for its class, and the one that its names suggest.
    pub(super) class_role: Option<Role>,
    pub(super) suggested_role: Option<Role>,
    pub(super) is_mlp: bool,
}

/// The names by which a call is understood. They are its own, unless it has borrowed those of the other run.
#[derive(Clone, Copy)]
pub(super) struct Spelling<'a> {
    pub path: &'a str,
    pub class: &'a str,
    /// Of the whole model, whose family name most classes begin with.
    pub model_class: &'a str,
}

impl Callee {
    pub(super) fn new(site: &Site, spelling: Spelling<'_>, class_role: Option<Role>) -> Self {
        let Spelling { path, class, .. } = spelling;
        let block = Block::of_path(path);
        Self {
            kind: site.kind,
            name: site.name.clone(),
            class: site.class.clone(),
            address: Address(path.into()),
            key: Key::of((site.kind, path)),
            kernel: paths::kernel_of(&path.into()),
            is_block: paths::layer_of(path) == Some(path),
            block,
            purpose: purpose_of(site),
            rotates: site.kind == CallKind::Module && rope::rotates(path, class),
            class_role,
            suggested_role: roles::suggested(site.kind, spelling),
            is_mlp: roles::names_an_mlp(class),
        }
    }

    pub fn renamed(&self, name: Name) -> Self {
        Self { name, ..self.clone() }
    }

    pub fn is_module(&self) -> bool {
        self.kind == CallKind::Module
    }

    /// The root module's path is empty, so it goes by its class.
    pub fn path(&self) -> &Name {
        if self.name.is_empty() { &self.class } else { &self.name }
    }
}

fn purpose_of(site: &Site) -> Purpose {
    let name = site.name.as_str();
    match site.kind {
        CallKind::Saved if sampling::names_notes(name) => Purpose::SamplerNotes,
        CallKind::Saved if name == slots::BEAM_PARENTS => Purpose::BeamParents,
        CallKind::Saved if name.ends_with(".topk_ids") => Purpose::Routing,
        _ if slots::names_embeddings(name) => Purpose::Embeddings,
        _ if denoising::is_scheduler(site) => Purpose::Scheduler,
        _ if denoising::is_noise(site) => Purpose::Noise,
        _ => Purpose::Work,
    }
}
