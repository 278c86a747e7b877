//! Text for a terminal: colour only where there is one, and nothing from a dump that it would obey.

use std::io::{ErrorKind, Write};
use std::time::{Duration, Instant};

use anstyle::{AnsiColor, Style};
use anyhow::Context;
use comfy_table::{Table, presets};
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use probe_compare::base::Progress;
use probe_compare::base::words::printable;

pub const BAD: Style = AnsiColor::Red.on_default().bold();
pub const GOOD: Style = AnsiColor::Green.on_default().bold();
pub const UNSURE: Style = AnsiColor::Yellow.on_default().bold();
pub const QUIET: Style = Style::new().dimmed();
pub const BOLD: Style = Style::new().bold();
pub const PLAIN: Style = Style::new();

/// Work that ends sooner shows no bar.
const PROGRESS_AFTER: Duration = Duration::from_millis(700);

#[derive(Default)]
pub struct Page(String);

impl Page {
    pub fn styled(&mut self, style: Style, text: &str) {
        self.0 += &format!("{style}{}{style:#}\n", printable(text));
    }

    pub fn line(&mut self, text: &str) {
        self.styled(PLAIN, text);
    }

    /// The first word stands out.
    pub fn verdict(&mut self, style: Style, sentence: &str) {
        let (word, rest) = sentence.split_at(sentence.find(' ').unwrap_or(sentence.len()));
        self.0 += &format!("{style}{}{style:#}", printable(word));
        self.line(rest);
    }

    /// An empty line, unless there is one already.
    pub fn gap(&mut self) {
        if !self.0.is_empty() && !self.0.ends_with("\n\n") {
            self.0.push('\n');
        }
    }

    /// A label is given once for a run of lines.
    pub fn labelled(&mut self, lines: &[(&str, String)]) {
        let repeats = |index: usize| index > 0 && lines[index - 1].0 == lines[index].0;
        let rows = lines.iter().enumerate().map(|(index, (label, text))| {
            (PLAIN, vec![if repeats(index) { String::new() } else { label.to_string() }, text.clone()])
        });
        self.table(rows);
    }

    pub fn table(&mut self, rows: impl IntoIterator<Item = (Style, Vec<String>)>) {
        let (mut table, mut styles) = (Table::new(), Vec::new());
        table.load_style(presets::NOTHING);
        for (style, cells) in rows {
            styles.push(style);
            table.add_row(cells.iter().map(|cell| printable(cell)));
        }
        for (line, style) in table.lines().zip(styles) {
            self.styled(style, &format!(" {}", line.trim_end()));
        }
    }

    pub fn without_colour(&self) -> String {
        anstream::adapter::strip_str(&self.0).to_string()
    }

    pub fn print(&self) -> anyhow::Result<()> {
        print(self.0.trim_end())
    }
}

/// A closed pipe is no error.
pub fn print(text: &str) -> anyhow::Result<()> {
    let mut out = anstream::stdout();
    match writeln!(out, "{text}").and_then(|()| out.flush()) {
        Err(cause) if cause.kind() == ErrorKind::BrokenPipe => Ok(()),
        result => result.context("standard output"),
    }
}

pub fn header(names: &[&str]) -> (Style, Vec<String>) {
    (QUIET, names.iter().map(ToString::to_string).collect())
}

pub fn complain(message: &str) {
    let _ = writeln!(anstream::stderr(), "{BAD}error:{BAD:#} {}", printable(message));
}

/// An error of a command that we have started.
#[derive(Debug)]
pub struct WithLog {
    pub message: String,
    pub log: std::path::PathBuf,
    /// The last few.
    pub lines: Vec<String>,
}

impl std::fmt::Display for WithLog {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for WithLog {}

pub fn complain_of(error: &anyhow::Error) {
    complain(&format!("{error:#}"));
    match error.downcast_ref() {
        Some(WithLog { log, lines, .. }) if lines.is_empty() => tell(PLAIN, &format!("{} is empty.", log.display())),
        Some(WithLog { log, lines, .. }) => {
            tell(PLAIN, &format!("{} ends with:", log.display()));
            lines.iter().for_each(|line| tell(QUIET, &format!("  {line}")));
        }
        None => {}
    }
}

/// A line of progress, on standard error.
pub fn tell(style: Style, text: &str) {
    let _ = writeln!(anstream::stderr(), "{style}{}{style:#}", printable(text));
}

/// Shows that work of unknown length goes on, if standard error is a terminal. Dropping it takes it away.
pub struct Spinner(ProgressBar);

impl Spinner {
    pub fn new(doing: &str) -> Self {
        let style = ProgressStyle::with_template("  {spinner} {prefix}, {elapsed}  {wide_msg:.dim}");
        let bar = ProgressBar::new_spinner().with_style(style.unwrap_or_else(|_| ProgressStyle::default_spinner()));
        bar.enable_steady_tick(Duration::from_millis(150));
        Self(bar.with_prefix(doing.to_owned()).with_finish(indicatif::ProgressFinish::AndClear))
    }

    pub fn show(&self, news: &str) {
        self.0.set_message(printable(news));
    }
}

/// Shows a bar on standard error, if that is a terminal and the work takes a while.
pub fn with_progress<T>(doing: &'static str, work: impl FnOnce(Progress<'_>) -> T) -> T {
    with_progress_of(doing, "steps", work)
}

pub fn with_progress_of<T>(doing: &'static str, units: &str, work: impl FnOnce(Progress<'_>) -> T) -> T {
    let style = ProgressStyle::with_template(&format!("{{msg}} {{wide_bar}} {{pos}}/{{len}} {units}, {{eta}} left"));
    let bar =
        ProgressBar::hidden().with_message(doing).with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
    let (began, shown) = (Instant::now(), std::sync::Once::new());
    let result = work(&|done, total| {
        if began.elapsed() > PROGRESS_AFTER {
            shown.call_once(|| bar.set_draw_target(ProgressDrawTarget::stderr()));
        }
        bar.set_length(total as u64);
        bar.set_position(done as u64);
    });
    bar.finish_and_clear();
    result
}
