//! `probe show`.

use anyhow::Result;
use probe_compare::base::losses;
use probe_compare::base::select::{Picked, Selection};
use probe_compare::base::words::{counted, grouped, number, numbered, sentence, special_values};
use probe_compare::import;
use probe_core::dump::{Call, Dump, Mesh, Rank, Side, State, Step};
use probe_core::format::manifest::Task;
use probe_core::format::record::{CallKind, Outcome};
use probe_core::value::{Content, Tensor, Value};
use rayon::prelude::*;

use crate::Exit;
use crate::selection::Picking;
use crate::terminal::{PLAIN, Page, QUIET, UNSURE, header};

const MOST_LISTED: usize = 40;
const MOST_DETAILED: usize = 4;
const FIRST_ELEMENTS: usize = 6;

/// Say what is in a dump, or in one op of it
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  probe show npu\n  probe show npu layers.7.mlp --step 2")]
pub struct Arguments {
    #[command(flatten)]
    picking: Picking,
    /// List every call, not only the first few
    #[arg(long)]
    all: bool,
}

pub fn run(Arguments { picking, all }: Arguments) -> Result<Exit> {
    let (dump, selection) = (import::open(&picking.dump)?, picking.selection());
    let mut page = Page::default();
    if selection.op.is_none() {
        overview(&mut page, &dump)?;
    }
    losses::of(&dump, "the dump").iter().for_each(|loss| page.styled(UNSURE, &sentence(&loss.clause)));
    if selection.op.is_some() {
        details(&mut page, &dump, &selection, all)?;
    } else if dump.ranks.iter().any(|rank| !rank.steps.is_empty()) {
        let (rank, number) = selection.steps_of(&dump)?[0];
        listing(&mut page, rank, &rank.step(number)?, all);
    }
    page.print().map(|()| Exit::Fine)
}

fn overview(page: &mut Page, dump: &Dump) -> Result<()> {
    let (first, mut steps) = (&dump.ranks[0], Vec::new());
    let (mut calls, mut gaps) = (0, 0u64);
    for rank in &dump.ranks {
        let count = |&number: &u64| rank.step(number).map(|step| (step.calls.len(), step.gaps()));
        for (more_calls, more_gaps) in rank.steps.par_iter().map(count).collect::<Result<Vec<_>, _>>()? {
            (calls, gaps) = (calls + more_calls, gaps.saturating_add(more_gaps));
        }
        steps.extend(&rank.steps);
    }
    steps.sort_unstable();
    steps.dedup();
    let ranks: Vec<u64> = dump.ranks.iter().map(|rank| rank.number().into()).collect();
    let kept = if first.manifest.task == Task::Tensor { "tensors" } else { "summaries" };
    let steps = if steps.is_empty() { "no step".into() } else { numbered("step", &steps) };
    let (path, calls, level) = (dump.path.display(), counted(calls, "call"), &first.manifest.level);
    page.line(&format!("{path} holds {kept} of {calls} at level {level}, in {steps} of {}.", numbered("rank", &ranks)));
    page.gap();
    let mut facts: Vec<(&str, String)> =
        first.manifest.settings.iter().map(|(name, value)| (&name[..], value.clone())).collect();
    facts.extend(first.mesh.map(|mesh| ("mesh", sizes_of(mesh))));
    facts.push(("weights", grouped(first.weights.len() as u64)));
    facts.extend([("modules", first.manifest.modules.join(", ")), ("command", first.manifest.command.join(" "))]);
    facts.retain(|(_, value)| !value.is_empty());
    page.labelled(&facts);
    page.gap();
    if gaps > 0 {
        page.styled(UNSURE, &format!("Gaps: {} lost or reduced to a summary.", counted(gaps, "tensor")));
    }
    Ok(())
}

fn sizes_of(mesh: Mesh) -> String {
    let groups = mesh.coordinates().into_iter().filter(|(_, group)| group.size > 1);
    groups.map(|(kind, group)| format!("{kind} {}", group.size)).collect::<Vec<_>>().join(", ")
}

/// As in `Step 3 (key 0.5) of rank 1 (tensor 1 of 2):`.
fn heading(rank: &Rank, step: &Step) -> String {
    let key = step.key.map(|key| format!(" (key {key})")).unwrap_or_default();
    let groups = rank.mesh.iter().flat_map(Mesh::coordinates).filter(|(_, group)| group.size > 1);
    let places: Vec<_> = groups.map(|(kind, group)| format!("{kind} {} of {}", group.index, group.size)).collect();
    let place = if places.is_empty() { String::new() } else { format!(" ({})", places.join(", ")) };
    format!("Step {}{key} of rank {}{place}:", step.number, rank.number())
}

fn ending(call: &Call) -> Option<String> {
    match &call.outcome {
        Some(Outcome::Returned) => None,
        Some(Outcome::Raised(message)) => Some(format!("raised {message}")),
        None => Some("its end is not in the dump".into()),
    }
}

fn listing(page: &mut Page, rank: &Rank, step: &Step, all: bool) {
    page.gap();
    page.line(&heading(rank, step));
    let shown = if all { step.calls.len() } else { step.calls.len().min(MOST_LISTED) };
    let rows = step.calls[..shown].iter().enumerate().map(|(index, call)| {
        let indent = "  ".repeat(step.lineage(index).skip(1).take(16).count());
        let output = call.outputs.iter().find(|slot| slot.value.tensor().is_some()).or(call.outputs.first());
        let output = ending(call).or(output.map(|slot| slot.value.to_string())).unwrap_or_default();
        (PLAIN, vec![format!("{indent}{}", call.site.label()), call.site.class.to_string(), output])
    });
    page.table([header(&["op", "class", "output"])].into_iter().chain(rows));
    note_unlisted(page, step.calls.len() - shown);
    if !step.states.is_empty() {
        state_listing(page, &step.states, all);
    }
}

fn state_listing(page: &mut Page, states: &[State], all: bool) {
    page.gap();
    let shown = if all { states.len() } else { states.len().min(MOST_LISTED) };
    let rows = states[..shown].iter().map(|state| {
        let cells = vec![
            state.name.to_string(),
            state.access.to_string(),
            state.request.clone().unwrap_or_default().to_string(),
            state.positions.as_ref().map(|range| format!("{}:{}", range.start, range.end)).unwrap_or_default(),
            state.layer.map(|layer| layer.to_string()).unwrap_or_default(),
            format!("{:016x}", state.hash),
        ];
        (PLAIN, cells)
    });
    page.table([header(&["state", "access", "request", "positions", "layer", "hash"])].into_iter().chain(rows));
    note_unlisted(page, states.len() - shown);
}

fn note_unlisted(page: &mut Page, count: usize) {
    if count > 0 {
        page.styled(QUIET, &format!("  and {} more; --all lists them", grouped(count as u64)));
    }
}

fn details(page: &mut Page, dump: &Dump, selection: &Selection, all: bool) -> Result<()> {
    let mut shown = 0;
    Ok(selection.visit(dump, |rank, step, picked| {
        for &picked in picked {
            page.gap();
            if shown == MOST_DETAILED && !all {
                page.styled(QUIET, "More calls match: choose with --step and --rank, or add --all.");
                return Ok(false);
            }
            detail(page, rank, step, picked)?;
            shown += 1;
        }
        Ok(true)
    })?)
}

fn detail(page: &mut Page, rank: &Rank, step: &Step, Picked { call, repeat }: Picked) -> probe_compare::Result<()> {
    let (module, call) = (step.module_of(call), &step.calls[call]);
    let facts = [
        Some(call.site.class.to_string()),
        module
            .filter(|module| call.site.kind != CallKind::Module && !module.is_empty())
            .map(|module| format!("in {module}")),
        Some(format!("step {}, rank {}", step.number, rank.number())),
        (repeat > 0).then(|| format!("call {repeat}")),
        Some(call.site.source.to_string()),
        ending(call),
    ];
    let facts: Vec<String> = facts.into_iter().flatten().filter(|fact| !fact.is_empty()).collect();
    page.line(&format!("{}: {}", call.site.label(), facts.join(", ")));
    let mut rows = vec![header(&["slot", "value", "min", "max", "mean", "norm", "elements"])];
    let mut add = |name: &str, described: String, tensor: Option<&Tensor>| -> probe_compare::Result<()> {
        let cells = tensor.map(|tensor| tensor_cells(rank, tensor)).transpose()?.unwrap_or_default();
        rows.push((PLAIN, [vec![name.to_owned(), described], cells].concat()));
        Ok(())
    };
    for slot in call.all_slots() {
        add(slot.name.as_str(), Value::to_string(&slot.value), slot.value.tensor())?;
    }
    for weight in
        rank.weights.iter().filter(|weight| call.site.kind == CallKind::Module && weight.module == call.site.name)
    {
        add(weight.name.as_str(), weight.tensor.layout.to_string(), Some(&weight.tensor))?;
    }
    page.table(rows);
    for line in statements(rank, step, call) {
        page.styled(QUIET, &format!("  {line}"));
    }
    Ok(())
}

/// What the recorder has stated about a call, a sentence for each thing.
fn statements(rank: &Rank, step: &Step, call: &Call) -> Vec<String> {
    let mut lines = Vec::from_iter(rank.stated_role(call).map(|role| format!("Its role is {role}.")));
    for side in [Side::Inputs, Side::Outputs] {
        for (index, slot) in call.slots(side).iter().enumerate() {
            if let (Side::Inputs, Some(edge)) = (side, call.source_of(index)) {
                let source = &step.calls[edge.call];
                let (name, output) = (&slot.name, &source.outputs[edge.output].name);
                let (label, line) = (source.site.label(), &source.site.source);
                let place = if line.is_empty() { String::new() } else { format!(" ({line})") };
                lines.push(format!("{name} is {output} of {label}{place}."));
            }
            if let Some(axes) = call.axes_of(side, index) {
                let words: Vec<_> = axes.iter().map(|axis| axis.word()).collect();
                lines.push(format!("{} has the axes [{}].", slot.name, words.join(", ")));
            }
        }
    }
    lines
}

fn tensor_cells(rank: &Rank, tensor: &Tensor) -> probe_compare::Result<Vec<String>> {
    let (dtype, count) = (&tensor.layout.dtype, tensor.layout.elements());
    let mut elements = match rank.elements(tensor)? {
        Some(bytes) => {
            let first = (0..count.min(FIRST_ELEMENTS)).map(|index| match dtype {
                _ if dtype.is_float() => number(dtype.float_at(&bytes, index)),
                _ if dtype.is_numeric() => dtype.integer_at(&bytes, index).to_string(),
                _ => format!("{:#x}", dtype.bits_at(&bytes, index)),
            });
            first.chain((count > FIRST_ELEMENTS).then(|| "...".into())).collect::<Vec<_>>().join(" ")
        }
        None if tensor.gap && tensor.content == Content::Absent => "lost (a gap)".into(),
        None if tensor.gap => "reduced to a summary (a gap)".into(),
        None if tensor.content.is_thinned() => "some rows, and a sketch of each".into(),
        None => "summary only".into(),
    };
    if let Some(stats) = tensor.stats.filter(|stats| stats.non_finite() > 0 || stats.lowest > 0) {
        elements = format!("{}; {elements}", special_values(stats));
    }
    let stats = tensor.stats.map(|stats| probe_compare::base::words::statistics(stats, count));
    Ok(stats.unwrap_or_default().into_iter().chain([elements]).collect())
}
