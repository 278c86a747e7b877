//! Small pairs of runs, each with its right answer and a snapshot of what is said of it.
//!
//! After a change to a sentence, `INSTA_UPDATE=always cargo test --test corpus` rewrites the snapshots.

mod builder;
mod model;

use model::{Fault, Run};
use ndarray::s;
use probe_compare::judge::{DoubtKind, Verdict};
use probe_compare::report::Report;
use probe_compare::{Both, Options, compare, import};
use probe_core::dtype::Dtype;
use probe_core::format::manifest::Task;

fn compared(target: Run, golden: Run) -> Report {
    let folder = tempfile::tempdir().unwrap();
    let dumps = Both::new(("target", target), ("golden", golden)).map(|(name, run)| {
        run.record(&folder.path().join(name));
        import::open(&folder.path().join(name)).unwrap()
    });
    let report = compare(dumps, &Options::default(), &|_, _| ()).unwrap().report;
    let doubts = report.doubts.iter().map(|doubt| format!("{:?}: {}; next: {}", doubt.kind, doubt.message, doubt.next));
    let lines: Vec<String> = std::iter::once(report.summary.clone()).chain(doubts).collect();
    let test = std::thread::current().name().unwrap().to_owned();
    insta::with_settings!({ omit_expression => true, prepend_module_to_snapshot => false }, {
        insta::assert_snapshot!(test, without_figures(&lines.join("\n").replace(folder.path().to_str().unwrap(), "")));
    });
    report
}

/// The last bits of a product depend on the processor, and the figures with them.
fn without_figures(text: &str) -> String {
    let mut words: Vec<&str> = text.split(' ').collect();
    for index in 0..words.len() {
        if words[index].contains('%') {
            words[index] = words[index].trim_start_matches(|it: char| it != '%');
        } else if words[index].starts_with(|it: char| it.is_ascii_digit()) && words[index].contains("e-") {
            words[index] = words[index].trim_start_matches(|it: char| it != ',');
        } else if words.get(index + 1) == Some(&"times") {
            words[index] = "N";
        } else if index > 0 && words[index - 1] == "position" && words[index].ends_with("):") {
            words[index] = "N):";
        }
    }
    words.join(" ")
}

#[track_caller]
fn assert_match(target: Run, golden: Run) {
    let report = compared(target, golden);
    assert_eq!(report.verdict, Verdict::Match, "{}", report.summary);
}

#[track_caller]
fn assert_named(target: Run, golden: Run, module: &str, step: u64) {
    let report = compared(target, golden);
    let place = report.first_divergence.unwrap_or_else(|| panic!("{}", report.summary)).place;
    assert_eq!((place.module.as_deref(), place.step), (Some(module), step));
}

#[track_caller]
fn assert_doubted(target: Run, golden: Run, kind: DoubtKind) {
    let report = compared(target, golden);
    assert_eq!(report.verdict, Verdict::Inconclusive, "{}", report.summary);
    assert!(report.doubts.iter().any(|doubt| doubt.kind == kind), "{:?}", report.doubts);
}

fn faulty(fault: Fault) -> Run {
    Run { fault, ..Run::target() }
}

fn with_experts(run: Run) -> Run {
    Run { has_experts: true, ..run }
}

fn summarised(run: Run) -> Run {
    Run { task: Task::Statistics, ..run }
}

#[test]
fn the_same_run_twice() {
    assert_match(Run::golden(), Run::golden());
}

#[test]
fn rounding_alone() {
    assert_match(Run::target(), Run::golden());
}

#[test]
fn rounding_alone_in_summaries() {
    assert_match(summarised(Run::target()), summarised(Run::golden()));
}

const SMALL_GAIN: Fault = |path, _, y| {
    if path == "layers.2.mlp.up" {
        *y *= 1.03;
    }
};

#[test]
fn a_small_gain() {
    assert_named(faulty(SMALL_GAIN), Run::golden(), "layers.2.mlp.up", 0);
}

#[test]
fn a_small_gain_in_summaries() {
    assert_named(summarised(faulty(SMALL_GAIN)), summarised(Run::golden()), "layers.2.mlp.up", 0);
}

#[test]
fn one_stale_token() {
    let target = faulty(|path, step, y| {
        if (path, step) == ("layers.1.attn.o_proj", 0) {
            let first = y.row(0).to_owned();
            y.row_mut(17).assign(&first);
        }
    });
    assert_named(target, Run::golden(), "layers.1.attn.o_proj", 0);
}

#[test]
fn one_unwritten_channel() {
    let target = faulty(|path, _, y| {
        if path == "layers.3.mlp.up" {
            y.column_mut(100).fill(0.0);
        }
    });
    assert_named(target, Run::golden(), "layers.3.mlp.up", 0);
}

#[test]
fn an_offset() {
    let target = faulty(|path, _, y| {
        if path == "layers.1.mlp.act" {
            *y += 0.02;
        }
    });
    assert_named(target, Run::golden(), "layers.1.mlp.act", 0);
}

#[test]
fn a_fault_in_one_decode_step() {
    let target = faulty(|path, step, y| {
        if (path, step) == ("layers.0.attn.v_proj", 3) {
            *y *= 1.25;
        }
    });
    assert_named(target, Run::golden(), "layers.0.attn.v_proj", 3);
}

#[test]
fn a_key_that_is_overwritten_in_the_cache() {
    let target = Run { overwritten_key: Some("layers.2.attn"), ..Run::target() };
    assert_named(target, Run::golden(), "layers.2.attn", 1);
}

#[test]
fn one_nan() {
    let target = faulty(|path, step, y| {
        if (path, step) == ("layers.2.attn_norm", 1) {
            y[[0, 5]] = f32::NAN;
        }
    });
    assert_named(target, Run::golden(), "layers.2.attn_norm", 1);
}

#[test]
fn nothing_but_nan_in_both_runs() {
    let fault: Fault = |_, _, y| y.fill(f32::NAN);
    assert_doubted(faulty(fault), Run { fault, ..Run::golden() }, DoubtKind::NothingFinite);
}

#[test]
fn a_target_that_stops_early() {
    assert_doubted(Run { chunks: vec![24, 1], ..Run::target() }, Run::golden(), DoubtKind::MissingWork);
}

#[test]
fn a_prompt_cut_short() {
    let golden = Run { chunks: vec![24], ..Run::golden() };
    assert_doubted(Run { chunks: vec![12], ..Run::target() }, golden, DoubtKind::MissingWork);
}

#[test]
fn a_prefill_in_chunks_against_one_pass() {
    assert_match(Run { chunks: vec![10, 10, 6, 1, 1], ..Run::target() }, Run { chunks: vec![28], ..Run::golden() });
}

#[test]
fn a_fused_projection() {
    assert_match(Run { fuses_qkv: true, ..Run::target() }, Run::golden());
}

#[test]
fn a_fault_in_one_part_of_a_fused_projection() {
    let target = faulty(|path, _, y| {
        if path == "layers.2.attn.qkv_proj" {
            y.slice_mut(s![.., 128..]).mapv_inplace(|it| 1.5 * it);
        }
    });
    assert_named(Run { fuses_qkv: true, ..target }, Run::golden(), "layers.2.attn.qkv_proj", 0);
}

#[test]
fn a_fault_before_the_runs_fork() {
    let mut target = faulty(SMALL_GAIN);
    target.tokens[26] += 1;
    assert_named(target, Run::golden(), "layers.2.mlp.up", 0);
}

#[test]
fn experts_that_flip_at_near_ties() {
    assert_match(with_experts(Run::target()), with_experts(Run::golden()));
}

#[test]
fn experts_that_are_off_by_one() {
    let target = Run { expert_shift: 1, ..Run::target() };
    assert_named(with_experts(target), with_experts(Run::golden()), "layers.0.mlp.gate", 0);
}

#[test]
fn a_fault_after_experts_have_flipped() {
    let target = faulty(|path, _, y| {
        if path == "layers.3.attn.q_proj" {
            *y *= 1.1;
        }
    });
    assert_named(with_experts(target), with_experts(Run::golden()), "layers.3.attn.q_proj", 0);
}

#[test]
fn a_float32_run_is_held_to_float32() {
    let target = faulty(|path, _, y| {
        if path == "layers.1.mlp_norm" {
            *y *= 1.0001;
        }
    });
    assert_named(Run { dtype: Dtype::F32, ..target }, Run::golden(), "layers.1.mlp_norm", 0);
}
