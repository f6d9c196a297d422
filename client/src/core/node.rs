//! What the client has learnt of one node: whether it answers, and how fast.

use std::net::SocketAddr;
use std::time::Duration;

use ringkv_wire::NodeId;

/// Shorter silences are the ordinary noise of schedulers.
const PATIENCE_MIN: Duration = Duration::from_millis(10);
pub(super) const PATIENCE_MAX: Duration = Duration::from_secs(1);
/// For a node that has never answered.
const PATIENCE_FIRST: Duration = Duration::from_millis(50);

const REDIAL_WAIT_MIN: Duration = Duration::from_millis(10);
/// Less than an operation waits before its last round but one, so that each sees a new dial and
/// has time for its result.
const REDIAL_WAIT_MAX: Duration = Duration::from_millis(140);

const COST_NANOS_MAX: u64 = PATIENCE_MAX.as_nanos() as u64;
const COST_NANOS_DECLINED_MIN: u64 = 1_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Health {
    /// The only state in which it is given requests.
    Up,
    /// It owes an answer to a ping or a greeting. It may be frozen, cut off or only slow.
    Silent,
    /// A connection to it was refused or broke.
    Down,
}

#[derive(Debug)]
pub(super) struct Node {
    /// `None` for a seed, which is only ever asked to describe the cluster.
    pub(super) id: Option<NodeId>,
    pub(super) address: SocketAddr,
    /// The seed address at which it answered, which may work where its own does not.
    pub(super) seed_address: Option<SocketAddr>,
    /// It is in the client's own datacenter.
    pub(super) is_near: bool,
    /// It is no member any more, and is only heard out.
    pub(super) has_left: bool,
    pub(super) health: Health,
    /// Why it last stopped being up, for errors.
    pub(super) trouble: Option<String>,
    /// One until its greeting says otherwise.
    pub(super) shards: u16,
    /// By shard. It never shrinks.
    pub(super) links: Vec<Option<usize>>,
    /// Links lost since it last answered a request.
    pub(super) failures: u32,
    pub(super) probe_at: Duration,
    /// Its recent latency as routing sees it: raised by refusals and worn down while it is idle.
    pub(super) cost_nanos: u64,
    /// Mean and mean deviation, smoothed as TCP does (RFC 6298).
    pub(super) latency_nanos: Option<(u64, u64)>,
}

impl Node {
    pub(super) fn new(id: Option<NodeId>, address: SocketAddr) -> Self {
        Self {
            id,
            address,
            seed_address: None,
            is_near: true,
            has_left: false,
            health: Health::Up,
            trouble: None,
            shards: 1,
            links: vec![None],
            failures: 0,
            probe_at: Duration::ZERO,
            cost_nanos: COST_NANOS_MAX,
            latency_nanos: None,
        }
    }

    pub(super) fn dial_address(&self) -> SocketAddr {
        self.seed_address.unwrap_or(self.address)
    }

    pub(super) fn set_shards(&mut self, shards: u16) {
        self.shards = shards;
        self.links.resize(self.links.len().max(shards.into()), None);
    }

    pub(super) fn record_latency(&mut self, latency: Duration) {
        let sample = latency.min(PATIENCE_MAX).as_nanos() as u64;
        let (mean, deviation) = self.latency_nanos.unwrap_or_else(|| {
            self.cost_nanos = sample;
            (sample, sample / 2)
        });
        self.latency_nanos =
            Some(((7 * mean + sample) / 8, (3 * deviation + mean.abs_diff(sample)) / 4));
        self.cost_nanos = (7 * self.cost_nanos + sample) / 8;
    }

    /// A first guess at its latency. It is capped because a driver that runs only during calls may
    /// read a greeting long after it came.
    pub(super) fn record_greeting(&mut self, latency: Duration) {
        if self.latency_nanos.is_none() {
            self.record_latency(latency.min(PATIENCE_FIRST / 3));
        }
    }

    /// Without this a node that refuses quickly would look like the best one.
    pub(super) fn record_decline(&mut self) {
        self.cost_nanos = (2 * self.cost_nanos).clamp(COST_NANOS_DECLINED_MIN, COST_NANOS_MAX);
    }

    /// Lets a node that was slow be tried again, after a few hundred requests that went elsewhere.
    pub(super) fn record_passed_over(&mut self) {
        self.cost_nanos -= self.cost_nanos.div_ceil(128);
    }

    /// How long it may say nothing before it is pinged, and then before it counts as silent.
    pub(super) fn patience(&self) -> Duration {
        self.latency_nanos.map_or(PATIENCE_FIRST, |(mean, deviation)| {
            Duration::from_nanos(mean + 4 * deviation).clamp(PATIENCE_MIN, PATIENCE_MAX)
        })
    }

    pub(super) fn redial_wait(&self) -> Duration {
        (REDIAL_WAIT_MIN * (1 << self.failures.min(8))).min(REDIAL_WAIT_MAX)
    }
}
