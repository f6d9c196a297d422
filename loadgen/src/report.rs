//! Counts and latencies, and how they are printed.

use std::fmt;
use std::time::Duration;

use hdrhistogram::Histogram;
use ringkv_client::printable;
use serde::Serialize;

use crate::checker::{Finding, Kind, Ticket};
use crate::freezes::Freezes;
use crate::stage::Stage;

/// For failed requests, and again for bad answers, so that neither kind hides the other.
const MESSAGES_MAX: usize = 5;
const LATENCY_MAX: Duration = Duration::from_hours(24);
const SIGNIFICANT_DIGITS: u8 = 3;

/// What happened in one stage. docs/loadgen.md defines the fields.
#[derive(Debug, Default, Serialize)]
pub(crate) struct Summary {
    pub(crate) rate: Option<u64>,
    seconds: f64,
    ops: u64,
    pub(crate) ops_per_second: f64,
    reads: u64,
    writes: u64,
    pub(crate) errors: u64,
    read_errors: u64,
    refused_writes: u64,
    unknown_writes: u64,
    unsent: u64,
    pub(crate) misses: u64,
    pub(crate) wrong_values: u64,
    pub(crate) stale_reads: u64,
    #[serde(flatten)]
    pub(crate) percentiles: Percentiles,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) freezes: Option<Freezes>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) outside_freezes: Option<Percentiles>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) keys_left: Option<u64>,
    pub(crate) first_errors: Vec<String>,
    first_bad_reads: Vec<String>,
    ops_each_second: Vec<u64>,
    #[serde(skip)]
    pub(crate) latencies: Latencies,
}

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub(crate) struct Percentiles {
    pub(crate) p50_us: f64,
    pub(crate) p99_us: f64,
    pub(crate) p999_us: f64,
    pub(crate) max_us: f64,
}

/// All that the plots need of a stage, in nanoseconds.
#[derive(Debug)]
pub(crate) struct Latencies {
    pub(crate) rate: Option<u64>,
    pub(crate) length: Duration,
    pub(crate) all: Histogram<u64>,
    pub(crate) outside_freezes: Option<Histogram<u64>>,
}

/// A summary in the making.
#[derive(Default)]
pub(crate) struct Tally {
    summary: Summary,
}

#[derive(Debug, Serialize)]
pub(crate) struct Report {
    #[serde(flatten)]
    timed: Summary,
    later_steps: Vec<Summary>,
    lost_writes: Option<u64>,
    preload: Option<Summary>,
    verify: Option<Summary>,
}

pub(crate) fn histogram() -> Histogram<u64> {
    Histogram::new_with_max(LATENCY_MAX.as_nanos() as u64, SIGNIFICANT_DIGITS)
        .expect("valid bounds")
}

impl Default for Latencies {
    fn default() -> Self {
        Self { rate: None, length: Duration::ZERO, all: histogram(), outside_freezes: None }
    }
}

impl Latencies {
    /// Requests answered a second.
    pub(crate) fn served(&self) -> f64 {
        if self.length.is_zero() { 0.0 } else { self.all.len() as f64 / self.length.as_secs_f64() }
    }
}

impl Percentiles {
    fn of(nanos: &Histogram<u64>) -> Self {
        let micros = |quantile| nanos.value_at_quantile(quantile) as f64 / 1e3;
        Self {
            p50_us: micros(0.5),
            p99_us: micros(0.99),
            p999_us: micros(0.999),
            max_us: micros(1.0),
        }
    }
}

impl Tally {
    /// `in_freeze` is `None` unless freezes are watched for.
    pub(crate) fn record(
        &mut self,
        now: Duration,
        ticket: Ticket,
        finding: Finding<'_>,
        in_freeze: Option<bool>,
    ) {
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
        let (latencies, nanos) = (&mut summary.latencies, (now - ticket.due).as_nanos() as u64);
        latencies.all.saturating_record(nanos);
        if in_freeze == Some(false) {
            latencies.outside_freezes.get_or_insert_with(histogram).saturating_record(nanos);
        }
    }

    pub(crate) fn finish(
        self,
        stage: &Stage,
        elapsed: Duration,
        freezes: Option<Freezes>,
    ) -> Summary {
        let mut summary = self.summary;
        (summary.latencies.rate, summary.latencies.length) = (stage.pace.rate(), elapsed);
        // A second that was cut short would pass for a slow one.
        summary.ops_each_second.resize(stage.length().unwrap_or(elapsed).as_secs() as usize, 0);
        Summary {
            rate: stage.pace.rate(),
            seconds: elapsed.as_secs_f64(),
            ops: summary.reads + summary.writes,
            ops_per_second: summary.latencies.served(),
            errors: summary.errors + stage.unsent(),
            unsent: stage.unsent(),
            percentiles: Percentiles::of(&summary.latencies.all),
            freezes,
            outside_freezes: summary.latencies.outside_freezes.as_ref().map(Percentiles::of),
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
        mut steps: Vec<Summary>,
        preload: Option<Summary>,
        verify: Option<Summary>,
    ) -> Self {
        let mut timed = steps.remove(0);
        // Whoever looks at this one figure must not miss a wrong value.
        timed.wrong_values += steps.iter().chain(&verify).map(|it| it.wrong_values).sum::<u64>();
        let lost_writes = verify.as_ref().map(|verify| verify.stale_reads);
        Self { timed, later_steps: steps, lost_writes, preload, verify }
    }

    pub(crate) fn steps(&self) -> impl Iterator<Item = &Summary> {
        [&self.timed].into_iter().chain(&self.later_steps)
    }

    pub(crate) fn to_json(&self) -> String {
        serde_json::to_string(self).expect("it has no maps")
    }

    pub(crate) fn found_bad_data(&self) -> bool {
        self.timed.wrong_values > 0 || self.lost_writes.is_some_and(|lost| lost > 0)
    }

    pub(crate) fn is_incomplete(&self) -> bool {
        self.verify.as_ref().is_some_and(|verify| verify.keys_left != Some(0))
    }
}

impl fmt::Display for Percentiles {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { p50_us, p99_us, p999_us, max_us } = self;
        write!(
            f,
            "p50 {p50_us:.0} us, p99 {p99_us:.0} us, p99.9 {p999_us:.0} us, max {max_us:.0} us"
        )
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { ops_per_second, reads, writes, seconds, .. } = self;
        writeln!(f, "{ops_per_second:.0} ops/s ({reads} reads, {writes} writes, {seconds:.2} s)")?;
        writeln!(f, "  latency  {}", self.percentiles)?;
        if let (Some(Freezes { count, .. }), Some(outside)) = (self.freezes, self.outside_freezes) {
            writeln!(f, "           {outside} outside {count} freezes of this machine")?;
        }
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
        for step in self.steps() {
            match step.rate {
                Some(rate) => write!(f, "run at {rate} a second: {step}")?,
                None => write!(f, "run: {step}")?,
            }
        }
        if let (Some(verify), Some(lost)) = (&self.verify, self.lost_writes) {
            writeln!(f, "verify: {verify}lost writes: {lost}")?;
        }
        Ok(())
    }
}
