//! The Markdown page of a run.

use std::env;

use ringkv_client::printable;

use super::{BY_LOAD, BY_PERCENTILE, HISTOGRAMS, JSON, grouped, pace};
use crate::report::{Percentiles, Report, Summary};

const PERCENTILES: [&str; 4] = ["p50 us", "p99 us", "p99.9 us", "max us"];

pub(super) fn render(title: Option<&str>, report: &Report) -> String {
    let sections = [
        format!("# {}", title.map_or("A run of ringkv-loadgen".into(), literal)),
        verbatim(&command()),
        figures(report),
        "In an open loop, latency runs from when a request was due. Failed requests are not in it."
            .into(),
        format!("![Latency by percentile]({BY_PERCENTILE})"),
        format!("![Latency by load]({BY_LOAD})"),
        "## Outside the freezes of the generator's machine".into(),
        outside_freezes(report),
        "## In full".into(),
        verbatim(&report.to_string()),
        format!(
            "The data: [{JSON}]({JSON}), and the HdrHistogram log [{HISTOGRAMS}]({HISTOGRAMS})."
        ),
    ];
    sections.join("\n\n") + "\n"
}

fn figures(report: &Report) -> String {
    let row = |step: &Summary| {
        let counts = [step.errors, step.wrong_values, step.stale_reads, step.misses];
        let figures = [step.ops_per_second].into_iter().chain(micros(&step.percentiles));
        (step.rate, figures.chain(counts.map(|count| count as f64)).collect())
    };
    let header = [&["served req/s"][..], &PERCENTILES, &["errors", "wrong", "stale", "not found"]];
    table(&header.concat(), report.steps().map(row))
}

fn outside_freezes(report: &Report) -> String {
    let watched = || {
        report.steps().filter_map(|step| Some((step.rate, step.freezes?, step.outside_freezes?)))
    };
    let rows = watched().map(|(rate, freezes, outside)| {
        let figures = [freezes.count as f64, freezes.seconds * 1e3];
        (rate, figures.into_iter().chain(micros(&outside)).collect())
    });
    let caveat = if watched().all(|(_, freezes, _)| freezes.real_time) {
        ""
    } else {
        " The thread was not allowed real-time priority, so a wait for a busy CPU counts as one too."
    };
    format!(
        "{}\n\nA freeze is a time of over 3 ms in which a thread that sleeps for 1 ms did not run. \
         These figures leave out the requests that overlap one.{caveat}",
        table(&[&["freezes", "frozen ms"][..], &PERCENTILES].concat(), rows)
    )
}

fn micros(percentiles: &Percentiles) -> [f64; 4] {
    [percentiles.p50_us, percentiles.p99_us, percentiles.p999_us, percentiles.max_us]
}

fn table(header: &[&str], rows: impl Iterator<Item = (Option<u64>, Vec<f64>)>) -> String {
    let mut text =
        format!("| Offered | {} |\n|---|{}", header.join(" | "), "--:|".repeat(header.len()));
    for (rate, figures) in rows {
        let cells: Vec<_> = figures.into_iter().map(grouped).collect();
        text += &format!("\n| {} | {} |", pace(rate), cells.join(" | "));
    }
    text
}

fn command() -> String {
    let quoted = |word: std::ffi::OsString| {
        let word = printable(&word.to_string_lossy());
        shlex::try_quote(&word).expect("a NUL has been escaped").into_owned()
    };
    let words: Vec<_> = env::args_os().skip(1).map(quoted).collect();
    format!("ringkv-loadgen {}", words.join(" "))
}

/// An indented block, since no text can close one as it could a fence.
fn verbatim(text: &str) -> String {
    text.lines().map(|line| format!("    {line}")).collect::<Vec<_>>().join("\n")
}

/// In Markdown any ASCII punctuation may be escaped, and nothing else has a meaning within a line.
fn literal(text: &str) -> String {
    let escaped = |it: char| it.is_ascii_punctuation().then_some('\\').into_iter().chain([it]);
    printable(text).chars().flat_map(escaped).collect()
}
