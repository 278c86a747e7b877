//! Healthy runs, and what a match says that it would have caught.

use ndarray::s;
use probe_compare::Run;
use probe_core::dtype::Dtype;

use crate::harness::builder::Argument::Floats;
use crate::harness::compared::{compared, scripted_with, threshold};
use crate::harness::decoder::Decoder;
use crate::harness::matrix::{normalise, random};

#[test]
fn the_same_run_twice() {
    compared(Decoder::golden(), Decoder::golden()).assert_match();
}

#[test]
fn rounding_alone() {
    compared(Decoder::target(), Decoder::golden()).assert_match();
}

#[test]
fn rounding_alone_in_summaries() {
    compared(Decoder::target().summarised(), Decoder::golden().summarised()).assert_match();
}

#[test]
fn a_float32_run_is_held_to_float32() {
    let target = Decoder::faulty(|path, _, y| {
        if path == "layers.1.mlp_norm" {
            *y *= 1.0001;
        }
    });
    let target = Decoder { dtype: Dtype::F32, ..target };
    compared(target, Decoder::golden()).assert_signal("error", "layers.1.mlp_norm", 0);
}

#[test]
fn a_norm_that_changes_nothing_in_the_golden_run_is_no_sum() {
    let compared = scripted_with(&threshold("experts=70%"), |dump, run| {
        let x = random("inputs", 24, 128, 1.0);
        let mut y = 1.001 * normalise(&random("results", 24, 128, 1.0));
        if run == Run::Target {
            y.slice_mut(s![17..18, ..]).scaled_add(0.6, &random("noise", 1, 128, 1.0));
        }
        let tokens: Vec<i64> = (0..24).collect();
        dump.requests(0, [("r0".to_owned(), &tokens[..])]);
        dump.enter("", "Model", &[Floats(&x)]);
        dump.module("experts", "Experts", &[Floats(&x)], &[Floats(&y)]);
        dump.module("norm", "RMSNorm", &[Floats(&y)], &[Floats(&normalise(&y))]);
        dump.leave(&[Floats(&normalise(&y))]);
    });
    compared.assert_match();
}
