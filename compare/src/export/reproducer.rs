//! A folder that a kernel's author can run: the faulty op's tensors, and a script.

use std::io::Write;
use std::path::Path;

use probe_core::format::record::CallKind;
use probe_core::value::{Content, Tensor, Value};
use serde_json::json;

use super::{Item, bundle, in_new_folder, new_file, refusal};
use crate::align::padding::{Padding, left_out};
use crate::measure::rank_pairs;
use crate::report::first_finding;
use crate::report::recorded::Recorded;
use crate::{Comparison, Error, Result};

const SCRIPT: &str = include_str!("reproduce.py");

/// For the first divergence. `model` is where the script can load a module from.
pub fn reproducer(comparison: &Comparison, model: Option<&str>, folder: &Path) -> Result<()> {
    let refused = |why: &str| Error::Request(format!("{}: no reproducer was written: {why}", folder.display()));
    let (view, finding) =
        first_finding(&comparison.ranks).ok_or_else(|| refused("the fault lies in no recorded op"))?;
    let (step, [target, golden]) = (view.measured, &comparison.dumps);
    let recorded = Recorded::load([target, golden], step)?;
    let owner =
        finding.owner.and_then(|owner| recorded.call(step, owner, 0)).filter(|call| call.site.kind != CallKind::Saved);
    let (owner, pair) = owner.zip(finding.pair).ok_or_else(|| refused("the fault lies in no recorded op"))?;
    let ranks = rank_pairs(target, golden).into_iter().find(|ranks| ranks[0].number() == step.rank);
    let [ours, theirs] = recorded.values(step, pair).map(|value| value?.tensor());
    let (ranks, results) = ranks.zip(ours.zip(theirs)).ok_or_else(|| refused("what differs is no tensor"))?;
    let (shown, assessment) = (step.call_of(pair), &view.judged.assessments[pair]);
    let child = match shown.kind {
        CallKind::Operator if owner.site.kind == CallKind::Module => {
            return Err(refused("the fault lies between two operators"));
        }
        _ => shown.name.strip_prefix(&*owner.site.name).unwrap_or(&shown.name).trim_start_matches('.'),
    };

    let item = |name: &str, tensor: &Tensor| Item { name: name.into(), rank: ranks[0], tensor: tensor.clone() };
    let mut items: Vec<_> =
        owner.inputs.iter().filter_map(|slot| Some(item(&slot.name, slot.value.tensor()?))).collect();
    let dtype = items
        .iter()
        .map(|item| &item.tensor)
        .chain([results.0])
        .map(|tensor| tensor.layout.dtype.clone())
        .find(|dtype| dtype.is_float());
    items.extend([item("target", results.0), Item { rank: ranks[1], ..item("golden", results.1) }]);
    let has_elements = |tensor: &Tensor| matches!(tensor.content, Content::Elements(_));
    if let Some(Item { name, .. }) = items.iter().find(|item| !has_elements(&item.tensor)) {
        return Err(refused(&format!(
            "the dumps lack the elements of {name}; record with task=\"tensor\" and keep_weights=True"
        )));
    }
    let weights =
        ranks[0].weights.iter().filter(|weight| weight.module == owner.site.name && has_elements(&weight.tensor));
    items.extend(weights.map(|weight| item(&format!("weights.{}", weight.name), &weight.tensor)));

    let scalar = |value: &Value| match value {
        Value::Bool(flag) => json!(flag),
        Value::Int(number) => json!(number),
        Value::Float(number) => json!(number),
        Value::Text(text) => json!(text),
        Value::None | Value::Opaque(_) | Value::Tensor(_) => json!(null),
    };
    let (paddings, chosen) = Padding::of_calls(ranks[0], &recorded.0[0])?;
    let rows =
        left_out(results.into(), chosen[finding.call as usize].map(|index| &paddings[index])).unwrap_or_default();
    let has_cache =
        owner.inputs.iter().any(|slot| matches!(slot.value, Value::Opaque(_))) && step.step > ranks[0].steps[0];
    let case = json!({
        "verdict": comparison.report.summary,
        "warning": has_cache.then_some("It was also given an object, such as a KV cache, that the dump does not hold."),
        "kind": if owner.site.kind == CallKind::Operator { "operator" } else { "module" },
        "name": owner.site.name,
        "class": owner.site.class,
        "model": model,
        "model_class": ranks[1].manifest.settings.get("model"),
        "dtype": dtype.map(|dtype| dtype.to_string()),
        "inputs": serde_json::Map::from_iter(owner.inputs.iter().map(|slot| (slot.name.to_string(), scalar(&slot.value)))),
        "child": child,
        "slot": step.pairs[pair].slot,
        "rows_left_out": (0..rows.len()).filter(|&row| rows[row]).collect::<Vec<_>>(),
        "signal": assessment.signal,
        "limit": assessment.limit,
    });
    in_new_folder(folder, || {
        for (name, text) in [("case.json", &format!("{case:#}\n")[..]), ("reproduce.py", SCRIPT)] {
            new_file(&folder.join(name))?.write_all(text.as_bytes()).map_err(refusal(folder))?;
        }
        bundle::write(&items, &folder.join("tensors.safetensors"))
    })
}
