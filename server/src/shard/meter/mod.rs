//! Timing the requests that this shard coordinates, stage by stage, and keeping the slowest.
//!
//! A request's stopwatch is the shard's `running` one for as long as its task is polled. Each answer
//! from a replica ends a lap, so the code between needs to carry nothing.

mod hot;

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;
use std::time::Duration;

use ringkv_env::Env;
use ringkv_wire::message::{Failure, Query, Target};
use ringkv_wire::vitals::{KEY_BYTES_SHOWN, PAUSE, RequestKind, ShardVitals, SlowRequest, Stage};
use ringkv_wire::{Histogram, KeyRef, Timestamp};
use smallvec::SmallVec;

use self::hot::HotKeys;
use super::Shard;
use crate::view::MemberIndex;

/// Off only in the build that `scripts/bench metrics` compares with.
const IS_ON: bool = !cfg!(feature = "unmetered");
const SLOWEST_MAX: usize = 16;
/// The slowest requests are of the last one to two of these.
const SLOW_WINDOW: Duration = Duration::from_secs(30);
const DELAY_PROBE_EVERY: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct Meter {
    running: Cell<Stopwatch>,
    times: RefCell<Times>,
    gets_at_once: Cell<u64>,
    failures: Cell<u64>,
    pub(super) overloads: Cell<u64>,
    /// It has been asked to compare or mend rows since the last pulse.
    pub(super) is_repairing: Cell<bool>,
    hot: HotKeys,
    slowest: RefCell<[Vec<SlowRequest>; 2]>,
    /// What it takes to be one of this window's, and when that ends.
    slow_above: Cell<Duration>,
    slow_until: Cell<Duration>,
}

#[derive(Default)]
struct Times {
    requests: [Histogram; 5],
    stages: [Histogram; 4],
    delays: Histogram,
}

/// In nanoseconds, since it is copied at each poll.
#[derive(Clone, Copy, Default)]
struct Stopwatch {
    /// Zero outside a request.
    lap_start: u64,
    stages: [u64; 4],
    /// The longest wait for a peer, and which it was.
    laggard: (u64, MemberIndex),
}

/// What a request is about.
#[derive(Clone, Copy)]
pub(super) struct Subject<'a> {
    kind: RequestKind,
    key: KeyRef<'a>,
    has_own_key: bool,
}

impl<'a> Subject<'a> {
    pub(super) fn row(kind: RequestKind, key: KeyRef<'a>) -> Self {
        Self { kind, key, has_own_key: true }
    }

    /// The key of a lookup, or of a scan of a table, only spreads the work.
    pub(super) fn query(query: &Query, key: KeyRef<'a>) -> Self {
        let kind = if matches!(query.target, Target::Term { .. }) {
            RequestKind::Lookup
        } else {
            RequestKind::Scan
        };
        Self { kind, key, has_own_key: matches!(query.target, Target::Partition { .. }) }
    }
}

/// Stands in for the stopwatch of a write that has no task.
pub(super) struct Logging {
    key: SmallVec<u8, 48>,
    start: Duration,
}

impl Logging {
    #[inline]
    pub(super) fn start(key: KeyRef<'_>, start: Duration) -> Option<Self> {
        IS_ON.then(|| Self { key: SmallVec::from(key.bytes()), start })
    }
}

impl<E: Env> Shard<E> {
    #[inline]
    pub(super) fn time_logged(&self, Logging { key, start }: &Logging, has_failed: bool) {
        let key = KeyRef::parse_prefix(key).expect("it was parsed before");
        let mut watch = Stopwatch::start(*start);
        watch.lap(Stage::LogSync, self.env.recent());
        self.record(Subject::row(RequestKind::Write, key), &watch, has_failed);
    }

    #[inline]
    pub(super) fn count_get_at_once(&self, key: KeyRef<'_>) {
        if IS_ON {
            self.meter.hot.note(key);
            self.meter.gets_at_once.update(|count| count + 1);
        }
    }

    /// Runs a request that was admitted at `start`.
    #[inline]
    pub(super) async fn timed<T>(
        &self,
        subject: Subject<'_>,
        start: Duration,
        mut request: Pin<&mut impl Future<Output = Result<T, Failure>>>,
    ) -> Result<T, Failure> {
        if !IS_ON {
            return request.await;
        }
        let (running, mut watch) = (&self.meter.running, Stopwatch::start(start));
        watch.lap(Stage::Queue, self.env.recent());
        let result = poll_fn(|cx| {
            running.set(watch);
            let polled = request.as_mut().poll(cx);
            watch = running.take();
            polled
        })
        .await;
        if result.is_err() {
            // It gave up on replicas that never answered.
            watch.lap(Stage::Peers, self.env.recent());
        }
        self.record(subject, &watch, result.is_err());
        result
    }

    /// The running request, if there is one, has been waiting for `member` since its last lap.
    #[inline]
    pub(super) fn lap(&self, stage: Stage, member: MemberIndex) {
        let mut watch = self.meter.running.get();
        if watch.lap_start != 0 {
            let nanos = watch.lap(stage, self.env.recent());
            if stage == Stage::Peers {
                watch.laggard = watch.laggard.max((nanos, member));
            }
            self.meter.running.set(watch);
        }
    }

    #[inline]
    fn record(&self, subject: Subject<'_>, watch: &Stopwatch, has_failed: bool) {
        let (meter, took) = (&self.meter, Duration::from_nanos(watch.stages.iter().sum()));
        let Times { requests, stages, .. } = &mut *meter.times.borrow_mut();
        requests[subject.kind as usize].record(took);
        for (times, nanos) in stages.iter_mut().zip(watch.stages).filter(|(_, nanos)| *nanos > 0) {
            times.record(Duration::from_nanos(nanos));
        }
        meter.failures.update(|count| count + u64::from(has_failed));
        if subject.has_own_key {
            meter.hot.note(subject.key);
        }
        if took > meter.slow_above.get() {
            self.keep_slow(subject, watch, has_failed);
        }
    }

    #[cold]
    fn keep_slow(
        &self,
        Subject { kind, key, has_own_key }: Subject<'_>,
        watch: &Stopwatch,
        has_failed: bool,
    ) {
        let (view, (peer_nanos, peer)) = (&self.routes().view, watch.laggard);
        let address_of =
            |member| view.cluster.members.get(usize::from(member)).map(|it| it.address);
        let peer = address_of(peer).filter(|_| peer_nanos > 0);
        let others = [
            ("a move", !view.cluster.moving.is_empty()),
            ("hints", self.hints.bytes() > 0),
            ("repair", self.meter.is_repairing.get()),
        ];
        let beside =
            self.engine.chores().chain(others.into_iter().filter(|it| it.1).map(|it| it.0));
        let shown = if has_own_key { key.partition().len().min(KEY_BYTES_SHOWN) } else { 0 };
        let slowest = &mut self.meter.slowest.borrow_mut()[0];
        slowest.push(SlowRequest {
            ended_at: Timestamp(self.env.wall_micros()),
            kind,
            table: key.table(),
            key: key.partition()[..shown].into(),
            stages: watch.stages.map(Duration::from_nanos),
            peer,
            has_failed,
            beside: beside.map(String::from).collect(),
        });
        slowest.sort_by_key(|it| std::cmp::Reverse(it.took()));
        slowest.truncate(SLOWEST_MAX);
        self.meter
            .slow_above
            .set(slowest.get(SLOWEST_MAX - 1).map(SlowRequest::took).unwrap_or_default());
    }

    /// Called about once a second.
    pub(super) fn age_meter(&self) {
        let (meter, now) = (&self.meter, self.env.now());
        meter.hot.age(now);
        meter.is_repairing.set(false);
        if now >= meter.slow_until.get() {
            let [slowest, last] = &mut *meter.slowest.borrow_mut();
            *last = std::mem::take(slowest);
            meter.slow_above.take();
            meter.slow_until.set(now + SLOW_WINDOW);
        }
    }

    /// A request cannot be timed before it is read, so this times a timer in its place.
    pub(super) async fn probe_delays(self: Rc<Self>) {
        let mut is_idle = false;
        loop {
            let wait = if is_idle { 10 * DELAY_PROBE_EVERY } else { DELAY_PROBE_EVERY };
            let (seen, due) = (self.requests_seen.get(), self.env.now() + wait);
            self.env.sleep_until(due).await;
            let late = self.env.now().saturating_sub(due);
            is_idle = self.requests_seen.get() == seen;
            if !is_idle || late > PAUSE {
                self.meter.times.borrow_mut().delays.record(late);
            }
            if late > PAUSE {
                tracing::warn!("shard {} stood still for {late:.1?}", self.index);
            }
        }
    }

    pub(super) fn vitals(&self) -> ShardVitals {
        let (meter, times) = (&self.meter, self.meter.times.borrow());
        let mut requests = times.requests.clone();
        requests[RequestKind::Get as usize].add(Duration::ZERO, meter.gets_at_once.get());
        ShardVitals {
            requests,
            stages: times.stages.clone(),
            failures: meter.failures.get(),
            overloads: meter.overloads.get(),
            delays: times.delays.clone(),
            peers: self.routes().peer_vitals(),
            queued_bytes: self.limits.requests.used() as u64,
            unsent_bytes: self.env.unsent_bytes_total() as u64,
            engine: self.engine.vitals(),
            hot_keys: meter.hot.hottest(self.env.now()),
            slowest: meter.slowest.borrow().concat(),
        }
    }
}

impl Stopwatch {
    #[inline]
    fn start(now: Duration) -> Self {
        Self { lap_start: (now.as_nanos() as u64).max(1), ..Self::default() }
    }

    #[inline]
    fn lap(&mut self, stage: Stage, now: Duration) -> u64 {
        let nanos = (now.as_nanos() as u64).saturating_sub(self.lap_start);
        self.lap_start += nanos;
        self.stages[stage as usize] += nanos;
        nanos
    }
}
