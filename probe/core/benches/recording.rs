//! What recording a tensor costs the calling thread, against a plain copy of it. It exits 1 if that is over its limit.

use std::hint::black_box;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use probe_core::dump::Dump;
use probe_core::engine::{Probe, Tensor};

const ROUNDS: usize = 41;
const STEP_BYTES: usize = 16 << 20;
const MOST_MODULES: usize = 400;
/// It guards the cost that was reached. The aim is 300.
const MOST_FIXED_NANOSECONDS: f64 = 450.0;
/// The model's own work, in which the writer catches up.
const REST_OF_STEP: Duration = Duration::from_millis(30);

/// Nanoseconds for each of the two tensors of a module.
fn timed(modules: usize, step: impl FnOnce()) -> f64 {
    let began = Instant::now();
    step();
    let taken = began.elapsed();
    while began.elapsed() < REST_OF_STEP {}
    taken.as_nanos() as f64 / (2 * modules) as f64
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// The writer reads each copy too. Taking that memory back from its cache costs more, the further apart the cores are.
fn read_on_another_core(copies: &[Vec<u8>]) {
    std::thread::scope(|scope| {
        let reader = scope.spawn(|| black_box(copies.iter().flatten().fold(0, |sum, byte| sum ^ byte)));
        // A thread that sleeps would hand the reader its own core.
        while !reader.is_finished() {}
    });
}

/// The copies go to memory that is used again in every step, so they pay for no allocation and no page fault.
fn measure(size: usize) -> Result<[f64; 2], Box<dyn std::error::Error>> {
    let (folder, modules) = (tempfile::tempdir()?, (STEP_BYTES / 2 / size).min(MOST_MODULES));
    let (probe, bytes) = (Probe::tensors(folder.path()), vec![1u8; size]);
    let tensor = || Tensor::new("bfloat16", &[1, size / 2], &bytes);
    let (mut copies, mut copying, mut recording) = (vec![bytes.clone(); 2 * modules], Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        copying.push(timed(modules, || copies.iter_mut().for_each(|copy| black_box(copy).copy_from_slice(&bytes))));
        read_on_another_core(&copies);
        recording.push(timed(modules, || {
            let mut pass = probe.pass();
            (0..modules).for_each(|_| drop(pass.module("layers.0.mlp", &tensor(), |_| Ok::<_, String>(tensor()))));
        }));
    }
    if !probe.close() || Dump::open(folder.path())?.ranks[0].dropped_records() > 0 {
        return Err("the recording is not whole".into());
    }
    Ok([median(copying), median(recording)])
}

fn main() -> Result<ExitCode, Box<dyn std::error::Error>> {
    println!("{:>10}{:>12}{:>12}{:>12}", "bytes", "copy ns", "record ns", "limit ns");
    let mut is_within = true;
    for size in [64, 2 << 10, 64 << 10, 2 << 20] {
        let [copy, record] = measure(size)?;
        let limit = 1.5 * copy + MOST_FIXED_NANOSECONDS;
        println!("{size:>10}{copy:>12.0}{record:>12.0}{limit:>12.0}");
        is_within &= record <= limit;
    }
    Ok(if is_within { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
