//! Runs in which nothing is found, and which have not earned a match.

use ndarray::s;
use probe_compare::base::precision::Precision;
use probe_compare::{Options, Run};

use crate::harness::builder::Argument::Floats;
use crate::harness::compared::{Compared, compared, scripted_with};
use crate::harness::decoder::{Decoder, Fault};
use crate::harness::matrix::{multiply, random, random_weight};

#[test]
fn nothing_but_nan_in_both_runs() {
    let fault: Fault = |_, _, y| y.fill(f32::NAN);
    compared(Decoder::faulty(fault), Decoder { fault, ..Decoder::golden() }).assert_doubt("nothing_finite");
}

#[test]
fn a_target_that_stops_early() {
    compared(Decoder { chunks: vec![24, 1], ..Decoder::target() }, Decoder::golden()).assert_doubt("missing_work");
}

#[test]
fn a_prompt_cut_short() {
    let golden = Decoder { chunks: vec![24], ..Decoder::golden() };
    compared(Decoder { chunks: vec![12], ..Decoder::target() }, golden).assert_doubt("missing_work");
}

/// In a chain of products, the error of each noisy token doubles within each limit. `noisy` gives their positions, each
/// with the error that the last product then adds.
fn with_noisy_tokens(chunks: &[usize], noisy: &[(usize, f32)]) -> Compared {
    scripted_with(&Options { precision: Some(Precision::Bf16), ..Options::default() }, |dump, run| {
        let mut position = 0;
        for &chunk in chunks {
            let tokens: Vec<i64> = (position..position + chunk).map(|it| it as i64).collect();
            dump.requests(position, [("r0".to_owned(), &tokens[..])]);
            position += chunk;
            let start = position - chunk;
            let noisy = noisy.iter().filter(|(at, _)| run == Run::Target && (start..position).contains(at));
            let mut x = random(&format!("inputs {position}"), chunk, 128, 1.0);
            dump.enter("", "Model", &[Floats(&x)]);
            for layer in 0..6 {
                let path = format!("layers.{layer}");
                let weight = random_weight(&path, 128, 128);
                dump.weight(&path, &weight);
                let mut y = multiply(x.view(), weight.view());
                for &(at, last_error) in noisy.clone() {
                    let (row, error) = (at - start, [0.004, 0.008, 0.016, 0.03, 0.06, last_error][layer]);
                    y.slice_mut(s![row..=row, ..]).scaled_add(error, &random(&format!("noise {layer}"), 1, 128, 1.0));
                }
                dump.module(&path, "Linear", &[Floats(&x)], &[Floats(&y)]);
                x = y;
            }
            dump.leave(&[Floats(&x)]);
            dump.step += 1;
        }
    })
}

#[test]
fn a_gross_error_in_a_decoded_token_that_was_off_already() {
    with_noisy_tokens(&[48, 1], &[(48, 0.25)]).assert_doubt("lone_row");
}

#[test]
fn a_gross_error_in_a_prompts_token_that_was_off_already() {
    with_noisy_tokens(&[48], &[(47, 0.25)]).assert_doubt("lone_row");
}

#[test]
fn such_errors_in_several_steps_do_not_excuse_each_other() {
    with_noisy_tokens(&[48, 1, 1, 1, 1, 1, 1, 1, 1, 1], &[(48, 0.25), (51, 0.25), (54, 0.25)]).assert_doubt("lone_row");
}

#[test]
fn a_slightly_smaller_error_in_the_same_small_step_is_no_excuse() {
    with_noisy_tokens(&[48, 2], &[(48, 0.2), (49, 0.1)]).assert_doubt("lone_row");
}

#[test]
fn a_token_that_is_off_and_goes_no_further_is_no_doubt() {
    with_noisy_tokens(&[48, 1], &[(48, 0.0)]).assert_match();
}
