//! Counts and latencies, and how they are printed.

use std::fmt;
use std::time::Duration;

use hdrhistogram::Histogram;
use ringkv_client::printable;
use serde::Serialize;

use crate::checker::{Finding, Kind, Ticket};
use crate::stage::Stage;

/// For failed requests, and again for bad answers, so that neither kind hides the other.
const MESSAGES_MAX: usize = 5;
const LATENCY_MAX: Duration = Duration::from_hours(24);
const SIGNIFICANT_DIGITS: u8 = 3;

/// What happened in one stage. docs/loadgen.md defines the fields.
#[derive(Debug, Default, Serialize)]
pub(crate) struct Summary {
    seconds: f64,
    ops: u64,
    ops_per_second: f64,
    reads: u64,
    writes: u64,
    pub(crate) errors: u64,
    read_errors: u64,
    refused_writes: u64,
    unknown_writes: u64,
    unsent: u64,
    misses: u64,
    wrong_values: u64,
    stale_reads: u64,
    p50_us: f64,
    p99_us: f64,
    p999_us: f64,
    max_us: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) keys_left: Option<u64>,
    pub(crate) first_errors: Vec<String>,
    first_bad_reads: Vec<String>,
    ops_each_second: Vec<u64>,
}

/// A summary in the making.
pub(crate) struct Tally {
    summary: Summary,
    latencies_nanos: Histogram<u64>,
}

#[derive(Debug, Serialize)]
pub(crate) struct Report {
    #[serde(flatten)]
    timed: Summary,
    lost_writes: Option<u64>,
    preload: Option<Summary>,
    verify: Option<Summary>,
}

impl Tally {
    pub(crate) fn new() -> Self {
        let histogram = Histogram::new_with_max(LATENCY_MAX.as_nanos() as u64, SIGNIFICANT_DIGITS);
        Self { summary: Summary::default(), latencies_nanos: histogram.expect("valid bounds") }
    }

    pub(crate) fn record(&mut self, now: Duration, ticket: Ticket, finding: Finding<'_>) {
        let summary = &mut self.summary;
        match finding {
            Finding::ReadError(why) => return summary.failed(|s| &mut s.read_errors, why),
            Finding::RefusedWrite(why) => return summary.failed(|s| &mut s.refused_writes, why),
            Finding::UnknownWrite(why) => return summary.failed(|s| &mut s.unknown_writes, why),
            Finding::Written | Finding::RightValue => {}
            Finding::Miss => summary.misses += 1,
            Finding::StaleMiss => {
                summary.misses += 1;
                summary.stale_reads += 1;
                summary.note_bad_read(ticket, "absent", "a write to it was acknowledged");
            }
            Finding::StaleValue => {
                summary.stale_reads += 1;
                summary.note_bad_read(ticket, "stale", "a later write was acknowledged");
            }
            Finding::WrongValue(why) => {
                summary.wrong_values += 1;
                summary.note_bad_read(ticket, "wrong", why);
            }
        }
        match ticket.kind {
            Kind::Write(_) => summary.writes += 1,
            Kind::Read(_) | Kind::ReadAbsent | Kind::Scan(_) => summary.reads += 1,
        }
        let second = now.as_secs() as usize;
        if summary.ops_each_second.len() <= second {
            summary.ops_each_second.resize(second + 1, 0);
        }
        summary.ops_each_second[second] += 1;
        self.latencies_nanos.saturating_record((now - ticket.due).as_nanos() as u64);
    }

    pub(crate) fn finish(self, stage: &Stage, elapsed: Duration) -> Summary {
        let micros = |quantile| self.latencies_nanos.value_at_quantile(quantile) as f64 / 1e3;
        let mut summary = self.summary;
        // A second that was cut short would pass for a slow one.
        summary.ops_each_second.resize(stage.length().unwrap_or(elapsed).as_secs() as usize, 0);
        let (ops, seconds) = (summary.reads + summary.writes, elapsed.as_secs_f64());
        Summary {
            seconds,
            ops,
            ops_per_second: if ops == 0 { 0.0 } else { ops as f64 / seconds },
            errors: summary.errors + stage.unsent(),
            unsent: stage.unsent(),
            p50_us: micros(0.5),
            p99_us: micros(0.99),
            p999_us: micros(0.999),
            max_us: micros(1.0),
            keys_left: stage.keys_left(),
            ..summary
        }
    }
}

impl Summary {
    #[cold]
    fn failed(&mut self, counter: fn(&mut Self) -> &mut u64, why: &str) {
        *counter(self) += 1;
        self.errors += 1;
        if self.first_errors.len() < MESSAGES_MAX {
            let message = printable(why);
            if !self.first_errors.contains(&message) {
                self.first_errors.push(message);
            }
        }
    }

    #[cold]
    fn note_bad_read(&mut self, ticket: Ticket, what: &str, why: &str) {
        if self.first_bad_reads.len() < MESSAGES_MAX {
            let key = ticket.key().bytes();
            self.first_bad_reads.push(format!("{} is {what}: {why}", key.escape_ascii()));
        }
    }
}

impl Report {
    pub(crate) fn new(
        mut timed: Summary,
        preload: Option<Summary>,
        verify: Option<Summary>,
    ) -> Self {
        // Whoever looks at this one figure must not miss a wrong value.
        timed.wrong_values += verify.as_ref().map_or(0, |verify| verify.wrong_values);
        let lost_writes = verify.as_ref().map(|verify| verify.stale_reads);
        Self { timed, lost_writes, preload, verify }
    }

    pub(crate) fn found_bad_data(&self) -> bool {
        self.timed.wrong_values > 0 || self.lost_writes.is_some_and(|lost| lost > 0)
    }

    pub(crate) fn is_incomplete(&self) -> bool {
        self.verify.as_ref().is_some_and(|verify| verify.keys_left != Some(0))
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { ops_per_second, reads, writes, seconds, .. } = self;
        writeln!(f, "{ops_per_second:.0} ops/s ({reads} reads, {writes} writes, {seconds:.2} s)")?;
        let Self { p50_us, p99_us, p999_us, max_us, .. } = self;
        writeln!(
            f,
            "  latency  p50 {p50_us:.0} us, p99 {p99_us:.0} us, p99.9 {p999_us:.0} us, max {max_us:.0} us"
        )?;
        let Self { errors, read_errors, refused_writes, unknown_writes, unsent, .. } = self;
        writeln!(
            f,
            "  errors   {errors} ({read_errors} reads, {refused_writes} refused writes, {unknown_writes} unknown writes, {unsent} unsent)"
        )?;
        let Self { wrong_values, stale_reads, misses, .. } = self;
        writeln!(f, "  values   {wrong_values} wrong, {stale_reads} stale, {misses} not found")?;
        if let Some(keys @ 1..) = self.keys_left {
            writeln!(f, "  gave up with {keys} keys left")?;
        }
        let mut messages = self.first_errors.iter().chain(&self.first_bad_reads);
        messages.try_for_each(|message| writeln!(f, "  ! {message}"))
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(preload) = &self.preload {
            write!(f, "preload: {preload}")?;
        }
        write!(f, "run: {}", self.timed)?;
        if let (Some(verify), Some(lost)) = (&self.verify, self.lost_writes) {
            writeln!(f, "verify: {verify}lost writes: {lost}")?;
        }
        Ok(())
    }
}
