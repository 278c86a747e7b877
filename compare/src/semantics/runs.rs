//! What a run's manifest says about it.

use std::collections::BTreeMap;

use probe_core::dump::{Dump, Rank};
use probe_core::format::manifest::{
    BACKWARD_LEFT_OUT, BYPASSED, FOLLOWS, FUSIONS_OFF, GUESSED_WARM_UP, HOOKED, KEPT_STEPS, LAYERS_ONLY, LOST_BECAUSE,
    NOT_HOOKED, NOT_IN_LEDGER, REPLAY_OF, SCREENED, WORKER,
};
use probe_core::format::record::Weight;

use super::engines::SECOND_ENGINE;
use crate::base::next_step::Replay;
use crate::base::precision::Precision;
use crate::base::{Both, Run};
use crate::import::tokenizer::Tokenizer;
use crate::import::{self, hub};

/// In a replay of operators, the setting that says which were not run again for lack of their inputs.
pub const NOT_REPLAYED: &str = "not replayed";
/// In a replay, the setting that names the only requests that were asked for.
pub const CHOSEN_REQUESTS: &str = "chosen requests";
const CHECKPOINT: &str = "checkpoint";
pub const CONFIG: &str = "config";
const TOKENIZER: &str = "tokenizer";
const CHAT_TEMPLATE: &str = "chat_template";
const VARIABLES: &str = "variables";
const OF_THE_ENGINE: &str = "engine.";

fn setting<'a>(rank: &'a Rank, name: &str) -> Option<&'a str> {
    rank.manifest.settings.get(name).map(String::as_str)
}

/// The id of the run that this one replays.
pub fn replayed_run(dump: &Dump) -> Option<&str> {
    setting(&dump.ranks[0], REPLAY_OF)
}

pub fn is_replay(dump: &Dump) -> bool {
    replayed_run(dump).is_some()
}

pub fn is_rank_of_a_replay(rank: &Rank) -> bool {
    setting(rank, REPLAY_OF).is_some()
}

pub fn is_replay_of_operators(dump: &Dump) -> bool {
    is_replay(dump) && dump.ranks[0].manifest.level == "debug"
}

pub fn not_replayed(dump: &Dump) -> Option<&str> {
    setting(&dump.ranks[0], NOT_REPLAYED)
}

pub fn has_chosen_requests(dump: &Dump) -> bool {
    setting(&dump.ranks[0], CHOSEN_REQUESTS).is_some()
}

pub fn is_replay_of_some_layers(dump: &Dump) -> bool {
    is_replay(dump) && dump.ranks[0].manifest.leaves_modules_out()
}

/// Quantised modules often keep their weights as buffers.
pub fn is_from_checkpoint(weight: &Weight) -> bool {
    !weight.buffer || weight.name.as_str().contains("weight")
}

/// Each with the name of its precision.
pub fn quantised_modules(dump: &Dump) -> BTreeMap<String, String> {
    let weights = dump.ranks.iter().flat_map(|rank| &rank.weights);
    let mut coarsest = BTreeMap::new();
    for weight in weights.filter(|weight| is_from_checkpoint(weight)) {
        if let Some(precision) = Precision::of_weight(&weight.tensor.layout).filter(|it| it.is_quantized()) {
            let known = coarsest.entry(&weight.module).or_insert(precision);
            *known = precision.max(*known);
        }
    }
    coarsest.into_iter().map(|(module, precision)| (module.to_string(), precision.to_string())).collect()
}

/// Whether it takes another run's tokens in the place of its own.
pub fn follows(dump: &Dump) -> bool {
    setting(&dump.ranks[0], FOLLOWS).is_some()
}

/// Whether it was compared while it ran, so that most of its steps hold only their tokens.
pub fn was_screened(rank: &Rank) -> bool {
    setting(rank, SCREENED).or(setting(rank, KEPT_STEPS)).is_some()
}

/// The first and the last step of such a rank that hold values.
pub fn kept_steps(rank: &Rank) -> Option<(u64, u64)> {
    let (first, last) = setting(rank, KEPT_STEPS)?.split_once('-')?;
    first.parse().ok().zip(last.parse().ok())
}

/// For such a run in which no rank has diverged: how its comparison went.
pub fn kept_no_step(dump: &Dump) -> Option<&str> {
    let has_diverged = dump.ranks.iter().any(|rank| kept_steps(rank).is_some());
    // A doubt makes the text longer.
    let tallies = dump.ranks.iter().filter_map(|rank| setting(rank, SCREENED));
    if has_diverged { None } else { tallies.max_by_key(|tally| tally.len()) }
}

pub fn left_backward_out(dump: &Dump) -> bool {
    dump.ranks.iter().any(|rank| setting(rank, BACKWARD_LEFT_OUT).is_some())
}

pub fn has_operators(rank: &Rank) -> bool {
    matches!(&rank.manifest.level[..], "L1" | "mix")
}

pub fn can_record_operators(dump: &Dump) -> bool {
    !["mindspore", "jax", "ggml"].iter().any(|runtime| setting(&dump.ranks[0], runtime).is_some())
}

/// Whether it was recorded from PyTorch outside any engine whose hooks name the requests.
pub fn is_plain_program(dump: &Dump) -> bool {
    let has = |library| setting(&dump.ranks[0], library).is_some();
    has("torch") && !has("vllm") && !has("sglang")
}

pub fn is_checkpoint(dump: &Dump) -> bool {
    import::origin(dump) == Some(import::CHECKPOINT)
}

/// A checkpoint or a folder of tensors, in which every tensor is a result in its own right.
pub fn is_plain_files(dump: &Dump) -> bool {
    matches!(import::origin(dump), Some(import::CHECKPOINT | import::LOOSE_FILES))
}

/// The folder or the name that the run's model was loaded from.
pub fn checkpoint(dump: &Dump) -> Option<&str> {
    setting(&dump.ranks[0], CHECKPOINT)
}

/// If this machine has it. It is read anew at each call.
pub fn tokenizer(dump: &Dump) -> Option<Tokenizer> {
    tokenizer_of_rank(&dump.ranks[0])
}

pub fn tokenizer_of_rank(rank: &Rank) -> Option<Tokenizer> {
    Tokenizer::read(&hub::folder_of(setting(rank, CHECKPOINT)?)?, setting(rank, TOKENIZER)?)
}

/// A replay of the whole target, with the checkpoint that either run names.
pub fn replay_of_target(dumps: Both<&Dump>) -> Replay {
    let model = dumps.into_iter().find_map(checkpoint).map(str::to_owned);
    Replay { dump: dumps.target.path.clone(), model, layer: None, request: None }
}

pub fn model_class(rank: &Rank) -> Option<&str> {
    setting(rank, "model")
}

/// What the run's switches round the factors of every product to, if that is coarser than float32.
pub fn product_precision(rank: &Rank) -> Option<Precision> {
    let of_cache = coarse_setting(rank, "kv_cache_dtype").filter(|precision| !precision.is_quantized());
    coarse_setting(rank, "fp32_matmul").max(coarse_setting(rank, "autocast")).max(of_cache)
}

/// What an engine quantises its KV cache to, by vLLM's names for that: `fp8`, `fp8_e5m2`, `int8_per_token_head`.
/// ggml's names count too.
pub fn cache_precision(rank: &Rank) -> Option<Precision> {
    match setting(rank, "kv_cache_dtype")? {
        name if Precision::of_ggml(name).is_some() => Precision::of_ggml(name),
        // With two bits of mantissa, it is nearer to four-bit integers than to the usual fp8.
        name if name.contains("e5m2") || name.contains('4') && !name.contains("e4m3") => Some(Precision::Int4),
        name => name.split('_').next()?.parse().ok().filter(|precision: &Precision| precision.is_quantized()),
    }
}

pub fn coarsest_weight(rank: &Rank) -> Option<Precision> {
    let weights = rank.weights.iter().filter(|weight| is_from_checkpoint(weight));
    weights.filter_map(|weight| Precision::of_weight(&weight.tensor.layout)).max()
}

pub fn convolution_precision(rank: &Rank) -> Option<Precision> {
    coarse_setting(rank, "fp32_conv")
}

pub fn states_autocast(rank: &Rank) -> bool {
    setting(rank, "autocast").is_some_and(|state| state != "unknown")
}

fn coarse_setting(rank: &Rank, name: &str) -> Option<Precision> {
    setting(rank, name)?.parse().ok().filter(|&precision| precision > Precision::Fp32)
}

/// Whether the run may have used TF32 or HF32 without saying so.
pub fn may_hide_tf32(rank: &Rank) -> bool {
    setting(rank, "fp32_matmul").is_none()
}

fn any_rank_has(dump: &Dump, name: &str) -> bool {
    dump.ranks.iter().any(|rank| setting(rank, name).is_some())
}

/// Whether the recorder kept the compiler's fused kernels from running.
pub fn has_fusions_off(dump: &Dump) -> bool {
    any_rank_has(dump, FUSIONS_OFF)
}

/// Whether a pass that was left out as a graph's warm-up may have been real work.
pub fn has_guessed_a_warm_up(dump: &Dump) -> bool {
    any_rank_has(dump, GUESSED_WARM_UP)
}

/// Whether chance decided which rank got which work, as it does among the workers of a pool.
pub fn has_unordered_workers(dump: &Dump) -> bool {
    dump.ranks.len() > 1 && any_rank_has(dump, WORKER)
}

pub fn was_only_watched(dump: &Dump) -> bool {
    dump.ranks[0].manifest.watch && dump.ranks[0].manifest.level == "debug"
}

/// Whether the recorder would have read a weight again after a load or an optimiser's step.
pub fn follows_updates(rank: &Rank) -> bool {
    let is_hooked = setting(rank, HOOKED).is_some_and(|hooks| hooks.contains("Optimizer.step"));
    is_hooked && rank.manifest.keep_last.is_none() && !is_rank_of_a_replay(rank)
}

/// The model of a script that this rank stands for.
pub fn second_engine(rank: &Rank) -> Option<&str> {
    setting(rank, SECOND_ENGINE)
}

/// The state that the ledger does not cover, in words.
pub fn not_in_ledger(dump: &Dump) -> Option<&str> {
    dump.ranks.iter().find_map(|rank| setting(rank, NOT_IN_LEDGER))
}

/// The settings that hold a runtime's version. Each runtime has settings that the others do not know.
const RUNTIMES: [&str; 6] = ["torch", "paddle", "mindspore", "jax", "onnxruntime", "ggml"];

/// How each run was set up, with one entry for each variable and each key of the config. What only some recorders look
/// for counts only if both have.
pub fn comparable_settings(dumps: Both<&Dump>) -> Both<BTreeMap<String, String>> {
    let all = dumps.map(|dump| &dump.ranks[0].manifest.settings);
    let is_one_runtime = all.map(|own| RUNTIMES.iter().find(|&&runtime| own.contains_key(runtime))).are_equal();
    let is_optional = |name: &str| match name {
        VARIABLES | CONFIG | TOKENIZER | CHAT_TEMPLATE => true,
        _ => name.starts_with(OF_THE_ENGINE) || !(is_one_runtime || RUNTIMES.contains(&name)),
    };
    let counts =
        |name: &str| !is_about_the_recording(name) && (!is_optional(name) || all.all(|it| it.contains_key(name)));
    let mut settings = all.map(|own| {
        let mut settings = BTreeMap::new();
        for (name, value) in own.iter().filter(|(name, _)| counts(name)) {
            let listed = value.split("; ").filter_map(|entry| entry.split_once('='));
            match name.as_str() {
                VARIABLES => settings.extend(listed.map(|(name, value)| (name.into(), value.into()))),
                CONFIG => settings.extend(listed.map(|(key, value)| (format!("{CONFIG}.{key}"), value.into()))),
                _ => settings.extend([(name.clone(), value.clone())]),
            }
        }
        settings
    });
    // Each version of Transformers, and each engine, adds keys of its own to a config.
    if ["transformers", "vllm", "sglang"].iter().any(|&library| !all.map(|own| own.get(library)).are_equal()) {
        let before = settings.clone();
        for run in Run::BOTH {
            settings[run].retain(|name: &String, _| {
                !name.starts_with(CONFIG) || name.contains("rope") || before[run.other()].contains_key(name)
            });
        }
    }
    settings
}

/// Settings that say what a dump lacks or where its weights lay, and nothing about how its model ran.
fn is_about_the_recording(setting: &str) -> bool {
    [
        BACKWARD_LEFT_OUT,
        BYPASSED,
        CHECKPOINT,
        FOLLOWS,
        FUSIONS_OFF,
        GUESSED_WARM_UP,
        HOOKED,
        LOST_BECAUSE,
        LAYERS_ONLY,
        NOT_HOOKED,
        NOT_IN_LEDGER,
        KEPT_STEPS,
        SCREENED,
        SECOND_ENGINE,
        WORKER,
    ]
    .contains(&setting)
}
