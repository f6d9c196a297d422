//! A stage of a run: which requests it makes, when they are due, and when it is over.

use std::ops::Range;
use std::time::Duration;

use ringkv_client::Level;

use crate::checker::{Kind, Ticket};
use crate::mix::{Mix, Request};
use crate::options::Options;
use crate::value::Key;

/// A pass over all keys gives up when nothing has succeeded for this many timeouts.
const STALLED_TIMEOUTS_MAX: u32 = 3;
/// In an open loop, requests that are due wait while this much is in flight.
const OPEN_IN_FLIGHT_MAX: usize = 16_384;
const OPEN_IN_FLIGHT_BYTES_MAX: usize = 256 << 20;
const NANOS_PER_SECOND: u128 = 1_000_000_000;

/// Its times count from its own start.
pub(crate) struct Stage {
    pub(crate) level: Option<Level>,
    pub(crate) pace: Pace,
    source: Source,
}

pub(crate) enum Pace {
    /// Each connection keeps this many requests in flight.
    Closed {
        pipeline: usize,
    },
    Open(Schedule),
}

pub(crate) struct Schedule {
    rate: u64,
    issued: u64,
    total: u64,
    /// The stage's time is up, and what was not issued never will be.
    over: bool,
    pub(crate) in_flight_max: usize,
}

enum Source {
    Probe { left: u32 },
    Mix { mix: Mix, end: Duration },
    Pass(Pass),
}

/// Every key once, and again for as long as it fails.
struct Pass {
    request: fn(u64) -> Request,
    untried: Range<u64>,
    failed: Vec<u64>,
    patience: Duration,
    last_success: Duration,
}

impl Stage {
    /// One read on each connection, so that they are all open before anything is timed.
    pub(crate) fn probe(options: &Options) -> Self {
        let source = Source::Probe { left: options.connections };
        Self { level: options.consistency, pace: Pace::Closed { pipeline: 1 }, source }
    }

    pub(crate) fn preload(options: &Options) -> Self {
        Self::pass(options, options.consistency, Request::Write)
    }

    /// Only a read of every replica is sure to meet a write that fewer than a quorum took.
    pub(crate) fn verify(options: &Options) -> Self {
        let level = match options.consistency {
            Some(Level::One | Level::LocalOne | Level::Replicas(_) | Level::SloppyQuorum) => {
                Level::All
            }
            Some(Level::LocalQuorum) => Level::LocalQuorum,
            Some(Level::Quorum | Level::EachQuorum | Level::All) | None => Level::Quorum,
        };
        Self::pass(options, Some(level), |key| Request::Read(Key::Stored(key)))
    }

    fn pass(options: &Options, level: Option<Level>, request: fn(u64) -> Request) -> Self {
        let pass = Pass {
            request,
            untried: 0..options.keys,
            failed: Vec::new(),
            patience: options.timeout * STALLED_TIMEOUTS_MAX,
            last_success: Duration::ZERO,
        };
        Self { level, pace: Pace::new(options, None), source: Source::Pass(pass) }
    }

    /// It starts as a closed loop.
    pub(crate) fn timed(options: &Options) -> Self {
        Self {
            level: options.consistency,
            pace: Pace::new(options, None),
            source: Source::Mix { mix: Mix::new(options), end: options.duration },
        }
    }

    /// Whether it has no more requests to start. A failure may yet give a pass more.
    pub(crate) fn is_spent(&self, now: Duration) -> bool {
        match &self.source {
            Source::Probe { left } => *left == 0,
            Source::Mix { end, .. } => now >= *end,
            Source::Pass(pass) => pass.left() == 0 || now > pass.last_success + pass.patience,
        }
    }

    /// Keeps an open loop that has fallen behind from running past its time.
    pub(crate) fn close_if_over(&mut self, now: Duration) {
        let over = self.is_spent(now);
        if let Pace::Open(schedule) = &mut self.pace {
            schedule.over = over;
        }
    }

    /// How long it starts requests for, if that is set beforehand.
    pub(crate) fn length(&self) -> Option<Duration> {
        match self.source {
            Source::Mix { end, .. } => Some(end),
            Source::Probe { .. } | Source::Pass(_) => None,
        }
    }

    pub(crate) fn next_request(&mut self) -> Request {
        match &mut self.source {
            Source::Probe { left } => {
                *left -= 1;
                Request::Read(Key::Absent(0))
            }
            Source::Mix { mix, .. } => mix.next_request(),
            Source::Pass(pass) => {
                let key = pass.untried.next().or_else(|| pass.failed.pop());
                (pass.request)(key.expect("the pass is not spent"))
            }
        }
    }

    pub(crate) fn note_end(&mut self, now: Duration, ticket: Ticket, failed: bool) {
        match &mut self.source {
            Source::Pass(pass) if failed => pass.failed.push(ticket.key),
            Source::Pass(pass) => pass.last_success = now,
            Source::Mix { mix, .. } if matches!(ticket.kind, Kind::Read(_)) && !failed => {
                mix.note_read(ticket.key)
            }
            Source::Probe { .. } | Source::Mix { .. } => {}
        }
    }

    /// How many keys a pass has not finished.
    pub(crate) fn keys_left(&self) -> Option<u64> {
        match &self.source {
            Source::Pass(pass) => Some(pass.left()),
            Source::Probe { .. } | Source::Mix { .. } => None,
        }
    }

    /// How many requests of an open loop have not been started.
    pub(crate) fn unsent(&self) -> u64 {
        match &self.pace {
            Pace::Open(schedule) => schedule.total - schedule.issued,
            Pace::Closed { .. } => 0,
        }
    }
}

impl Pace {
    /// For one step of the timed run.
    pub(crate) fn new(options: &Options, rate: Option<u64>) -> Self {
        let Some(rate) = rate else { return Self::Closed { pipeline: options.pipeline as usize } };
        let total = (options.duration.as_nanos() * u128::from(rate)).div_ceil(NANOS_PER_SECOND);
        let in_flight_max = OPEN_IN_FLIGHT_MAX.min(OPEN_IN_FLIGHT_BYTES_MAX / options.value_size);
        Self::Open(Schedule { rate, issued: 0, total: total as u64, over: false, in_flight_max })
    }

    pub(crate) fn rate(&self) -> Option<u64> {
        match self {
            Self::Open(schedule) => Some(schedule.rate),
            Self::Closed { .. } => None,
        }
    }
}

impl Schedule {
    pub(crate) fn next_due(&self) -> Option<Duration> {
        let (seconds, part) = (self.issued / self.rate, self.issued % self.rate);
        let nanos = part * NANOS_PER_SECOND as u64 / self.rate;
        (self.issued < self.total && !self.over).then(|| Duration::new(seconds, nanos as u32))
    }

    /// Takes the next request if it is due, and says since when.
    pub(crate) fn take_due(&mut self, now: Duration) -> Option<Duration> {
        self.next_due().filter(|&due| due <= now).inspect(|_| self.issued += 1)
    }
}

impl Pass {
    fn left(&self) -> u64 {
        self.untried.end - self.untried.start + self.failed.len() as u64
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;
    use crate::options::CommandLine;

    fn options(flags: &str) -> Options {
        let command = format!("loadgen --target redis://127.0.0.1:1 {flags}");
        CommandLine::parse_from(command.split(' ')).options.unwrap()
    }

    #[test]
    fn the_mix_has_its_share_of_writes_and_zipf_has_hot_keys() {
        // With exponent 0.99, the first of 100 ranks has 18.9% of the weight.
        for (distribution, hottest) in [("uniform", 1000..1200), ("zipf", 18_000..20_000)] {
            let mut stage = Stage::timed(&options(&format!(
                "--keys 100 --reads 0.75 --distribution {distribution}"
            )));
            let (mut counts, mut writes) = ([0; 100], 0);
            for _ in 0..100_000 {
                let request = stage.next_request();
                let (Request::Read(Key::Stored(key)) | Request::Write(key)) = request else {
                    panic!("{request:?}");
                };
                counts[key as usize] += 1;
                writes += u32::from(matches!(request, Request::Write(_)));
            }
            counts.sort_unstable();
            assert!(counts[0] > 0 && hottest.contains(&counts[99]), "{counts:?}");
            assert!((24_000..26_000).contains(&writes), "{writes}");
        }
    }

    #[test]
    fn late_requests_keep_the_times_they_were_due() {
        let Pace::Open(mut schedule) = Pace::new(&options("--duration 1100ms"), Some(4)) else {
            panic!()
        };
        let mut due_by = |millis| -> Vec<_> {
            let take = || schedule.take_due(Duration::from_millis(millis));
            std::iter::from_fn(take).map(|due| due.as_millis()).collect()
        };
        assert_eq!(due_by(600), [0, 250, 500]);
        assert_eq!(due_by(9000), [750, 1000]);
    }
}
