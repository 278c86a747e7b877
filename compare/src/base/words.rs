//! Numbers and lists as they read in a sentence.

use std::borrow::Cow;

use probe_core::dtype::Dtype;
use probe_core::value::{Layout, Name, Stats, Value};

use super::Both;

/// A relative error: a percentage where that is easy to read.
pub fn share(value: impl Into<f64>) -> String {
    match value.into() {
        0.0 => "0".into(),
        value if !value.is_finite() => number(value),
        value if value >= 10.0 => format!("{}x", number((value * 10.0).round() / 10.0)),
        value if value >= 0.0995 => format!("{:.0}%", value * 100.0),
        value if value >= 0.00995 => format!("{:.1}%", value * 100.0),
        value if value >= 0.001 => format!("{:.2}%", value * 100.0),
        value => format!("{value:.1e}"),
    }
}

/// A limit, which must not read like the error that is over it.
pub fn share_below(limit: f32, error: f32) -> String {
    if share(limit) == share(error) { "a little less".into() } else { share(limit) }
}

/// Whole numbers in full, others to about six digits.
pub fn number(value: f64) -> String {
    match value.abs() {
        size if size.is_nan() => "NaN".into(),
        size if size.is_infinite() || (size < 1e16 && size.fract() == 0.0) => format!("{value}"),
        size if (1e-4..1e6).contains(&size) => {
            let text = format!("{value:.*}", (5 - size.log10().floor() as i32).max(1) as usize);
            text.trim_end_matches('0').trim_end_matches('.').into()
        }
        _ => format!("{:e}", format!("{value:.4e}").parse().unwrap_or(value)),
    }
}

/// To two digits, for a figure that is only good for its size.
pub fn rounded(value: f64) -> String {
    let short = format!("{value:.1e}");
    match short.parse::<f64>() {
        Ok(value) if value == 0.0 || !(f64::MIN_POSITIVE..1e-4).contains(&value.abs()) => number(value),
        _ => short,
    }
}

/// Minimum, maximum, mean and norm, with a dash for what is not known.
pub fn statistics(stats: Stats, elements: usize) -> [String; 4] {
    let specials = stats.non_finite().saturating_add(stats.lowest);
    let has_ordinary = specials < elements as u64 || specials == Stats::UNCOUNTED;
    let figure = |value: f64| if has_ordinary && !value.is_nan() { number(value) } else { "-".into() };
    [stats.min, stats.max, stats.mean, stats.norm].map(figure)
}

/// "row [0, 7]", for a row along the last dimension.
pub fn row(layout: &Layout, row: usize) -> String {
    let mut coordinates = layout.coordinates(row * layout.width());
    coordinates.pop();
    format!("row {coordinates:?}")
}

/// "rows [0, 3-5], [1, 7]". The rows ascend.
pub fn rows(layout: &Layout, rows: &[usize]) -> String {
    let side_by_side = layout.shape.iter().rev().nth(1).copied().unwrap_or(1).max(1);
    let runs = rows.chunk_by(|a, b| a + 1 == *b && b % side_by_side > 0).map(|run| {
        let first = row(layout, run[0]);
        let until = if let [_, .., last] = run { format!("-{}", last % side_by_side) } else { String::new() };
        format!("{}{until}]", &first["row ".len()..first.len() - 1])
    });
    format!("row{} {}", if rows.len() == 1 { "" } else { "s" }, some_of(runs, 6))
}

pub fn grouped(count: u64) -> String {
    let digits = count.to_string();
    let groups: Vec<_> = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).collect();
    groups.join(",")
}

/// "1 step", "2,048 steps".
pub fn counted(count: impl TryInto<u64>, noun: &str) -> String {
    let count = count.try_into().unwrap_or(u64::MAX);
    format!("{} {noun}{}", grouped(count), if count == 1 { "" } else { "s" })
}

/// "step 3", "steps 0-4, 7". The numbers ascend.
pub fn numbered(noun: &str, numbers: &[u64]) -> String {
    let runs = numbers.chunk_by(|a, b| a.checked_add(1) == Some(*b)).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    format!("{noun}{} {}", if numbers.len() == 1 { "" } else { "s" }, some_of(runs, 6))
}

/// The first few, and how many more there are.
pub fn some_of(items: impl IntoIterator<Item = impl ToString>, most: usize) -> String {
    let mut items = items.into_iter();
    let shown: Vec<String> = items.by_ref().take(most).map(|item| item.to_string()).collect();
    match items.count() {
        0 => shown.join(", "),
        more => format!("{} and {} more", shown.join(", "), grouped(more as u64)),
    }
}

/// Escapes what could move a terminal's cursor or reorder its text.
pub fn printable(text: &str) -> String {
    let is_active = |c: char| c.is_control() || matches!(c, '\u{2028}'..='\u{202E}' | '\u{2066}'..='\u{2069}');
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        if is_active(c) { escaped.extend(c.escape_default()) } else { escaped.push(c) }
    }
    escaped
}

pub fn sentence(clause: &str) -> String {
    let mut characters = clause.chars();
    characters.next().into_iter().flat_map(char::to_uppercase).chain(characters).chain(['.']).collect()
}

/// "2 NaN and 1 inf".
pub fn special_values(stats: Stats) -> String {
    let Stats { nan, pos_inf, neg_inf, lowest, .. } = stats;
    let counts = [(nan, "NaN"), (pos_inf, "inf"), (neg_inf, "-inf"), (lowest, "at the type's lowest value")];
    let parts: Vec<_> = counts
        .iter()
        .filter(|(count, _)| *count > 0)
        .map(|&(n, what)| if n == Stats::UNCOUNTED { what.into() } else { format!("{} {what}", grouped(n)) })
        .collect();
    if parts.is_empty() { "ordinary numbers only".into() } else { parts.join(" and ") }
}

/// The recorder's options for the operators of one module in one step.
pub fn zoom_settings(module: &Name, step: u64) -> String {
    let modules = if module.is_empty() { String::new() } else { format!("modules=[{module:?}], ") };
    format!("task=\"tensor\", level=\"mix\", {modules}step=[{step}]")
}

/// With its point, and in the fewest digits that give it back: -1.0, 0.7.
pub fn float(value: f64) -> String {
    if f64::from(value as f32) == value { format!("{:?}", value as f32) } else { format!("{value:?}") }
}

/// An element with enough digits to tell it from its neighbours in its type.
pub fn in_full(dtype: &Dtype, value: f64) -> String {
    let short = number(value);
    let reads_back =
        short.parse::<f64>().is_ok_and(|read| read == value || (dtype.size() == 4 && read as f32 == value as f32));
    if reads_back || dtype.size() < 4 || value.is_nan() { short } else { float(value) }
}

/// Two numbers, in more digits if they would read alike.
pub fn told_apart(values: Both<f64>) -> Both<String> {
    let short = values.map(number);
    if short.are_equal() && values.target != values.golden { values.map(float) } else { short }
}

/// A number may be a token id, and text a prompt.
pub fn redacted_value(value: &Value) -> String {
    match value {
        Value::Int(_) | Value::Float(_) => "a number".into(),
        Value::Text(_) => "text".into(),
        _ => value.to_string(),
    }
}

/// An exception's type, without its message.
pub fn redacted_error(error: &Name) -> String {
    error.to_string().split(':').next().unwrap_or_default().into()
}

/// As it must be typed in a command.
pub fn shell_word(text: &str) -> Cow<'_, str> {
    shlex::try_quote(text).unwrap_or(text.into())
}

/// `token 7042 " Paris"`, or without the word.
pub fn token(id: i64, word: Option<&str>) -> String {
    word.map_or(format!("token {id}"), |word| format!("token {id} {word:?}"))
}

/// Each text around the first character that differs, in quotes. `None` if they are the same.
pub fn where_texts_part(texts: Both<&str>) -> Option<Both<String>> {
    const BEFORE: usize = 24;
    const AFTER: usize = 40;
    let same = texts.target.chars().zip(texts.golden.chars()).take_while(|(a, b)| a == b).count();
    let first = same.saturating_sub(BEFORE);
    let excerpt = |text: &str| {
        let shown: String = text.chars().take(same + AFTER).skip(first).collect();
        let dots = |is_cut: bool| if is_cut { "…" } else { "" };
        format!("{:?}", format!("{}{shown}{}", dots(first > 0), dots(text.chars().count() > same + AFTER)))
    };
    (!texts.are_equal()).then(|| texts.map(excerpt))
}
