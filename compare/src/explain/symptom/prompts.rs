//! Prompts of other lengths.

use probe_core::error::Result;

use super::{Kind, Symptom};
use crate::align::Views;
use crate::base::words::counted;
use crate::base::{Both, Run};

/// For token ids. Only the first text of a batch is looked at.
pub fn describe(views: &Views<'_>) -> Result<Option<Symptom>> {
    let layouts = views.runs.as_ref().map(|view| view.layout());
    let bytes = views.elements()?.filter(|_| layouts.all(|it| it.dtype.is_integer() && it.elements() > 0));
    let Some(bytes) = bytes else { return Ok(None) };
    let ids = Both::from_fn(|run| layouts[run].decoded_row(&bytes[run], 0));
    let (longer, word) =
        if ids.target.len() > ids.golden.len() { (Run::Target, "more") } else { (Run::Golden, "fewer") };
    let (long, short) = (&ids[longer], &ids[longer.other()]);
    let extra = long.len() - short.len();
    let same_start = long.iter().zip(short).take_while(|(a, b)| a == b).count();
    let place = match () {
        () if extra == 0 => return Ok(None),
        () if long.ends_with(short) => "at its start".into(),
        () if long.starts_with(short) => "at its end".into(),
        () if long.ends_with(&short[same_start..]) => format!("at position {same_start}"),
        () => return Ok(None),
    };
    let tokens = counted(extra, &format!("{word} token"));
    Ok(Symptom::new(Kind::Length, format!("the target's prompt has {tokens} {place}, and is otherwise the same")))
}
