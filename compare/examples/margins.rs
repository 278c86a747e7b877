//! Prints how near a pair of runs comes to the judge's limits: `cargo run --release --example margins -- TARGET GOLDEN`.
//! A third argument keeps only the ops whose names hold that text.
//!
//! Run it on healthy pairs before a number in `base::tuning` is lowered, and on faulty ones before one is raised.

use std::path::PathBuf;

use probe_compare::base::words::share;
use probe_compare::{Both, Error, Options, Result, compare, import, judge};

const MOST_LINES: usize = 12;

fn main() -> Result<()> {
    let mut arguments = std::env::args_os().skip(1).map(PathBuf::from);
    let paths = Both::from_fn(|_| arguments.next()).complete().ok_or(Error::Request("name two dumps".into()))?;
    let wanted = arguments.next().map(|text| text.display().to_string()).unwrap_or_default();
    let options = Options { keeps_every_step: true, ..Options::default() };
    let comparison = compare(paths.map(|path| import::open(&path)).transpose()?, &options, &|_, _| ())?;
    let report = &comparison.report;
    println!("{}", report.summary);
    println!(
        "{}",
        serde_json::json!({ "verdict": report.verdict, "first": report.first_divergence.as_ref().map(|it| &it.place), "power": report.power })
    );

    let steps = judge::every_step(&comparison.ranks).collect::<Result<Vec<_>>>()?;
    let values = steps.iter().flat_map(|(_, view)| (0..view.measured.pairs.len()).map(move |pair| (view, pair)));
    let values = values.filter(|(view, pair)| view.measured.original(*pair) == *pair);
    let values = values.filter(|(view, pair)| view.measured.call_of(*pair).label().to_string().contains(&wanted));
    let mut nearest: Vec<_> =
        values.filter_map(|(view, pair)| Some((view.judged.assessments[pair].excess()?, view, pair))).collect();
    nearest.sort_by(|(a, ..), (b, ..)| b.total_cmp(a));
    for (excess, view, pair) in nearest.into_iter().take(MOST_LINES) {
        let (step, assessment) = (&view.measured, view.judged.assessments[pair]);
        let place = format!("step {} {} {}", step.step, step.call_of(pair).label(), step.pairs[pair].slot);
        println!(
            "{excess:.2}\t{}\t{place}\t{} of {}",
            assessment.signal.key,
            share(assessment.observed),
            share(assessment.limit)
        );
        assessment.grounds.iter().for_each(|grounds| println!("\t{grounds:.4?}"));
    }
    Ok(())
}
