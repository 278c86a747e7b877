//! Puts the page together. All that comes from a dump is inside compressed data, where it cannot be taken for markup.

use std::collections::BTreeMap;
use std::io::Write;

use base64::Engine;
use flate2::Compression;
use flate2::write::GzEncoder;

use crate::overview::Overview;
use crate::site::json;

macro_rules! assets {
    ($($name:literal),*) => { concat!($(include_str!(concat!("../assets/", $name)), "\n"),*) };
}

const BODY: &str = assets!("body.html");
const STYLE: &str = assets!("uplot/uPlot.min.css", "style.css");
const SCRIPT: &str = concat!(
    "/* uPlot is used under this licence:\n",
    assets!("uplot/LICENSE"),
    "*/\n",
    assets!("uplot/uPlot.iife.min.js", "dom.js", "data.js", "levels.js", "route.js", "story.js", "chart.js", "heat.js"),
    assets!("cache.js", "outcome.js", "texts.js", "tree.js", "pictures.js", "slice.js", "panel.js", "main.js"),
);

/// JSON as gzip in base64.
pub fn pack(json: &[u8]) -> String {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    let packed = encoder.write_all(json).and_then(|()| encoder.finish()).expect("writing to memory cannot fail");
    base64::engine::general_purpose::STANDARD.encode(packed)
}

/// With no `parts`, the page asks the server that it came from.
pub fn assemble(overview: &Overview, parts: Option<&BTreeMap<String, String>>) -> String {
    let summary = overview.summary.replace('&', "&amp;").replace('<', "&lt;");
    let data = serde_json::json!({ "overview": pack(&json(overview)), "parts": parts });
    let connect = if parts.is_some() { "'none'" } else { "'self'" };
    format!(
        r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="referrer" content="no-referrer">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'unsafe-inline'; connect-src {connect}">
<link rel="icon" href="data:,">
<title>probe: {summary}</title>
<style>{STYLE}</style>
<noscript><p>{summary}</p><p>The rest of this report needs JavaScript.</p></noscript>
{BODY}
<script type="application/json" id="data">{data}</script>
<script>{SCRIPT}</script>
</html>
"#
    )
}
