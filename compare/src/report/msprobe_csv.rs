//! One step of one rank, in the columns and by the formulas of msprobe 26's result file.

use std::io::{self, Write};

use probe_core::dtype::Dtype;
use probe_core::dump::{Rank, Side};
use probe_core::format::manifest::Task;
use probe_core::format::record::{CallKind, Weight};
use probe_core::value::{Checksum, Name, Reported, Slot, Tensor, Value};
use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::StepView;
use super::csv::as_text;
use super::recorded::Recorded;
use crate::align::slots;
use crate::import::row_name;
use crate::judge::Status;
use crate::judge::weights::{Standing, standing};
use crate::measure::rank_pairs;
use crate::select::Selection;
use crate::{Comparison, Result};

const HEAD: &str = "NPU Name,Bench Name,NPU Dtype,Bench Dtype,NPU Tensor Shape,Bench Tensor Shape,NPU Requires_grad,Bench Requires_grad";
const OF_TENSORS: &str = "Cosine,EucDist,MaxAbsErr,MaxRelativeErr,One Thousandth Err Ratio,Five Thousandths Err Ratio";
const OF_STATISTICS: &str =
    "Max diff,Min diff,Mean diff,L2norm diff,MaxRelativeErr,MinRelativeErr,MeanRelativeErr,NormRelativeErr";
const STATISTICS: &str = "NPU max,NPU min,NPU mean,NPU l2norm,Bench max,Bench min,Bench mean,Bench l2norm";
const TAIL: &str = "Requires_grad Consistent,Result,Err_message,NPU_Stack_Info";
const BLOCK: usize = 4096;

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Tensors,
    Statistics,
    Checksums,
}

struct Row {
    names: [String; 2],
    values: [Option<Value>; 2],
    status: Status,
    source: Name,
}

/// The outer result is for the dumps; the inner is for `out`.
pub fn write(comparison: &Comparison, view: StepView<'_>, out: impl Write) -> Result<io::Result<()>> {
    let [target, golden] = &comparison.dumps;
    let Some(ranks) = rank_pairs(target, golden).into_iter().find(|pair| pair[0].number() == view.measured.rank) else {
        return Ok(Ok(()));
    };
    let rows = rows(ranks, view, &Recorded::load([target, golden], view.measured)?);
    let has_checksums =
        |row: &Row| row.values.iter().all(|value| reported(value).is_some_and(|r| r.checksum.is_some()));
    let (mode, columns) = match ranks.map(|rank| rank.manifest.task) {
        [Task::Tensor, Task::Tensor] => (Mode::Tensors, vec![HEAD, OF_TENSORS, STATISTICS, TAIL, "Data_name"]),
        _ if rows.iter().any(has_checksums) => (Mode::Checksums, vec![HEAD, "NPU MD5,BENCH MD5", TAIL]),
        _ => (Mode::Statistics, vec![HEAD, OF_STATISTICS, STATISTICS, TAIL]),
    };
    let lines = rows.par_iter().map(|row| cells(ranks, row, mode)).collect::<Result<Vec<_>>>()?;
    let mut writer = csv::Writer::from_writer(out);
    let written = writer.write_record(columns.join(",").split(','));
    let written = written.and_then(|()| lines.iter().try_for_each(|line| writer.write_record(line)));
    Ok(written.map_err(io::Error::from).and_then(|()| writer.flush()))
}

/// The target's calls in the order of their ends, each with its inputs, weights and outputs.
fn rows(ranks: [&Rank; 2], view: StepView<'_>, recorded: &Recorded) -> Vec<Row> {
    let step = view.measured;
    let place = |(pair, assessment): (&crate::measure::step::Pair, &crate::judge::Assessment)| {
        ((pair.call as usize, pair.is_output, pair.indexes[0].map(usize::from)), assessment.status)
    };
    let statuses: FxHashMap<_, _> = step.pairs.iter().zip(&view.judged.assessments).map(place).collect();
    let weights =
        view.rank.measured.weights.iter().filter(|weight| standing(weight, &Default::default()) == Standing::Different);
    let differing: Vec<_> = weights.map(|weight| (&weight.module, &weight.name)).collect();
    let by_module = ranks.map(|rank| {
        let mut weights = FxHashMap::<&Name, Vec<&Weight>>::default();
        rank.weights
            .iter()
            .filter(|w| !w.buffer)
            .for_each(|weight| weights.entry(&weight.module).or_default().push(weight));
        weights
    });
    let repeats = recorded.0.each_ref().map(|step| Selection::default().calls_in(step));
    let mut rows = Vec::new();
    for &(index, _) in recorded.0[0].timeline.iter().filter(|(_, side)| *side == Side::Outputs) {
        let calls = [0, 1].map(|run| recorded.call(step, index as u32, run));
        let mut source = recorded.0[0].calls[index].site.source.clone();
        for side in [Side::Inputs, Side::Outputs] {
            let lists = [0, 1].map(|run| {
                let Some(call) = calls[run] else { return Vec::new() };
                let own = by_module[run]
                    .get(&call.site.name)
                    .filter(|_| side == Side::Inputs && call.site.kind == CallKind::Module);
                let slot = |weight: &&Weight| Slot {
                    name: format!("parameters.{}", weight.name).into(),
                    value: Value::Tensor(weight.tensor.clone()),
                };
                let unchanged = own
                    .into_iter()
                    .flatten()
                    .map(slot)
                    .filter(|slot| call.inputs.iter().all(|input| input.name != slot.name));
                call.slots(side).iter().cloned().chain(unchanged).collect()
            });
            for found in
                slots::pair(&lists[0], &lists[1]).into_iter().map(<[_; 2]>::from).filter(|found| found[0].is_some())
            {
                let slots = [0, 1].map(|run| found[run].map(|at| &lists[run][at]));
                let name = |run: usize| {
                    let repeat = repeats[run][step.calls[index].indexes[run]? as usize].repeat;
                    Some(row_name(calls[run]?, repeat, slots[run]?))
                };
                let weight = slots[0].and_then(|slot| slot.name.strip_prefix("parameters.")).map(Name::from);
                let status = match statuses.get(&(index, side == Side::Outputs, found[0])) {
                    Some(status) => *status,
                    None if weight.is_some_and(|name| differing.contains(&(&step.calls[index].name, &name))) => {
                        Status::Made(crate::judge::Kind::Weight)
                    }
                    None => Status::Identical,
                };
                let (names, values) =
                    ([0, 1].map(|run| name(run).unwrap_or("N/A".into())), slots.map(|slot| Some(slot?.value.clone())));
                rows.push(Row { names, values, status, source: std::mem::take(&mut source) });
            }
        }
    }
    rows
}

fn reported(value: &Option<Value>) -> Option<&Reported> {
    value.as_ref()?.tensor()?.reported.as_deref()
}

/// Maximum, minimum, mean and norm.
fn figures(value: &Option<Value>) -> [Option<f64>; 4] {
    match (value, reported(value)) {
        (_, Some(reported)) => [reported.max, reported.min, reported.mean, reported.norm],
        (Some(Value::Tensor(Tensor { stats: Some(stats), .. })), _) => match stats.nan {
            0 => [
                Some(if stats.pos_inf > 0 { f64::INFINITY } else { stats.max }),
                Some(if stats.neg_inf > 0 { f64::NEG_INFINITY } else { stats.min }),
                Some(stats.mean),
                Some(stats.norm),
            ],
            _ => [Some(f64::NAN); 4],
        },
        (Some(Value::Int(number)), _) => [Some(*number as f64); 4],
        (Some(Value::Float(number)), _) => [Some(*number); 4],
        _ => [None; 4],
    }
}

/// As Python prints it.
fn float(value: f64) -> String {
    let text = format!("{value:?}");
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        _ if value.is_nan() => "Nan".into(),
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}

fn cells(ranks: [&Rank; 2], Row { names, values, status, source }: &Row, mode: Mode) -> Result<Vec<String>> {
    let each =
        |cell: &dyn Fn(&Option<Value>) -> Option<String>| values.each_ref().map(|v| cell(v).unwrap_or("N/A".into()));
    let python = |flag: bool| if flag { "True" } else { "False" }.to_owned();
    let class = |value: &Option<Value>| match value.as_ref()? {
        Value::Tensor(tensor) => Some(format!("torch.{}", tensor.layout.dtype)),
        Value::Bool(_) => Some("<class 'bool'>".into()),
        Value::Int(_) => Some("<class 'int'>".into()),
        Value::Float(_) => Some("<class 'float'>".into()),
        Value::Text(_) => Some("<class 'str'>".into()),
        Value::None | Value::Opaque(_) => None,
    };
    let shape = |value: &Option<Value>| {
        class(value)
            .map(|_| format!("{:?}", value.as_ref().and_then(Value::tensor).map_or(&[][..], |t| &t.layout.shape)))
    };
    let grads = each(&|value| reported(value)?.requires_grad.map(python));
    let mut cells: Vec<String> = [names.clone(), each(&class), each(&shape), grads.clone()].concat();
    cells.iter_mut().for_each(|cell| *cell = as_text(cell));
    match mode {
        Mode::Tensors => cells.extend(tensor_metrics(ranks, values)?),
        Mode::Statistics => cells.extend(statistic_metrics(values)),
        Mode::Checksums => {
            cells.extend(each(&|value| match (value.as_ref()?, reported(value).and_then(|r| r.checksum)) {
                (_, Some(Checksum::Crc32(sum))) => Some(format!("{sum:08x}")),
                (_, Some(Checksum::Xor(sum))) => Some(format!("{sum:#018x}")),
                (Value::Tensor(_) | Value::None | Value::Opaque(_), _) => None,
                (Value::Text(text), _) => Some(format!("{:08x}", crc32fast::hash(text.as_bytes()))),
                (Value::Float(number), _) => Some(format!("{:08x}", crc32fast::hash(float(*number).as_bytes()))),
                (scalar, _) => Some(format!("{:08x}", crc32fast::hash(scalar.to_string().as_bytes()))),
            }))
        }
    }
    for value in values.iter().filter(|_| mode != Mode::Checksums) {
        cells.extend(figures(value).map(|figure| match (value, figure) {
            (Some(Value::Text(text)), _) => as_text(text),
            (Some(scalar @ (Value::Bool(_) | Value::Int(_))), _) => scalar.to_string(),
            (_, figure) => figure.map_or("None".into(), float),
        }));
    }
    let (result, message) = match status {
        Status::Made(_) => ("error", r#"["error: The error is made here."]"#),
        Status::Inherited => ("warning", r#"["warning: It inherits an error from before."]"#),
        _ => ("pass", "[]"),
    };
    cells.extend([
        python(grads[0] == grads[1]),
        result.into(),
        message.into(),
        if source.is_empty() { "N/A".into() } else { as_text(source) },
    ]);
    let [ours, theirs] = values
        .each_ref()
        .map(|value| reported(value).map(|r| &r.file[..]).filter(|file| !file.is_empty()).unwrap_or("-1"));
    cells.extend((mode == Mode::Tensors).then(|| as_text(&format!("['{ours}', '{theirs}']"))));
    Ok(cells)
}

fn statistic_metrics(values: &[Option<Value>; 2]) -> Vec<String> {
    let [target, golden] = values.each_ref().map(figures);
    let is_text = |value: &Option<Value>| matches!(value, Some(Value::Text(_) | Value::Bool(_)));
    let cell = |figure: usize, is_relative: bool| match (target[figure], golden[figure]) {
        _ if values[1].is_none() => "N/A".into(),
        _ if values.iter().any(is_text) && values[0] != values[1] => "diff".into(),
        (t, g) if t.map(float) == g.map(float) => "0".into(),
        (Some(t), Some(g)) if !is_relative => float(t - g),
        (Some(t), Some(g)) => match ((t - g) / g).abs() * 100.0 {
            share if share.is_finite() => format!("{share:?}%"),
            other => float(other),
        },
        _ => "diff".into(),
    };
    (0..8).map(|column| cell(column % 4, column >= 4)).collect()
}

/// Unlike our own metrics, these count masks and padding, and add an epsilon where the golden value is zero.
fn tensor_metrics(ranks: [&Rank; 2], values: &[Option<Value>; 2]) -> Result<[String; 6]> {
    let all = |word: &str| Ok(std::array::from_fn(|_| word.to_owned()));
    let [Some(target), Some(golden)] = values.each_ref().map(|value| value.as_ref()?.tensor()) else {
        return all(if values[1].is_none() { "N/A" } else { "unsupported" });
    };
    let (count, dtypes) = (target.layout.elements(), [&target.layout.dtype, &golden.layout.dtype]);
    if count != golden.layout.elements() {
        return all("shape unmatched");
    }
    let bytes = ranks[0].elements(target)?.zip(ranks[1].elements(golden)?);
    let Some((t_bytes, g_bytes)) = bytes.filter(|_| count > 0 && dtypes.iter().all(|dtype| dtype.is_numeric())) else {
        return all("unsupported");
    };
    let is_single = dtypes[1].is_float() && *dtypes[1] != Dtype::F64;
    let (mut sums, mut largest, mut within) = ([0.0; 4], [0.0f64; 2], [0usize; 2]);
    let limits = [0.001, 0.005].map(|limit: f64| if is_single { f64::from(limit as f32) } else { limit });
    let mut blocks = [[0.0; BLOCK]; 2];
    for start in (0..count).step_by(BLOCK) {
        let len = BLOCK.min(count - start);
        for (side, bytes) in [&t_bytes, &g_bytes].into_iter().enumerate() {
            dtypes[side].decode(&bytes[start * dtypes[side].size()..], &mut blocks[side][..len]);
        }
        for (&t, &g) in blocks[0][..len].iter().zip(&blocks[1]) {
            if t.is_nan() != g.is_nan() || t.is_infinite() != g.is_infinite() {
                return all("N/A");
            }
            let (t, g) = if t.is_finite() { (t, g) } else { (0.0, 0.0) };
            let relative = match (is_single, g == 0.0) {
                (true, true) => ((t as f32 + f32::EPSILON - f32::EPSILON) / f32::EPSILON).abs().into(),
                (true, false) => ((t as f32 - g as f32) / g as f32).abs().into(),
                (false, true) => (t / f64::EPSILON).abs(),
                (false, false) => ((t - g) / g).abs(),
            };
            sums.iter_mut().zip([t * g, t * t, g * g, (t - g) * (t - g)]).for_each(|(sum, term)| *sum += term);
            largest = [largest[0].max((t - g).abs()), largest[1].max(relative)];
            within = [within[0] + usize::from(relative < limits[0]), within[1] + usize::from(relative < limits[1])];
        }
    }
    let cosine = match [sums[1], sums[2]].map(|squares| squares.sqrt() <= f64::EPSILON) {
        [true, true] => 1.0,
        [false, false] => sums[0] / (sums[1].sqrt() * sums[2].sqrt()),
        _ => f64::NAN,
    };
    let cosine = if cosine > 0.9999 { (cosine * 1e6).round() / 1e6 } else { cosine };
    let [tight, loose] = within.map(|part| part as f64 / count as f64);
    let mut cells = [cosine, sums[3].sqrt(), largest[0], largest[1], tight, loose].map(float);
    for column in [0, 1, 4, 5].into_iter().filter(|_| count == 1) {
        cells[column] = "unsupported".into();
    }
    Ok(cells)
}
