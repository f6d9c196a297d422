//! What a node is told when it starts.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use ringkv_wire::{Cluster, Member, Name, NodeId, Placement, Timestamp, Weight};

use crate::Secret;

pub const MEMORY_PER_SHARD_BYTES_MIN: usize = 48 << 20;

/// A shard's receive buffers, pooled buffers, stack and the like.
const SHARD_OVERHEAD_BYTES: usize = 16 << 20;
const HOUR: Duration = Duration::from_secs(3600);
const DAY_MINUTES: u64 = 24 * 60;

#[derive(Clone, Debug)]
pub struct Config {
    /// Must exist, and be used by nothing else.
    pub dir: PathBuf,
    pub listen: Listen,
    /// Ignored unless the directory is new.
    pub join: Option<Join>,
    /// Serve from this directory even if peers know a later state of it.
    pub accepts_old_copy: bool,
    pub shards: u16,
    /// If they are left out, these three are as in the last run or as the replaced node's. A joiner's
    /// datacenter is otherwise that of the node that it joins through.
    pub datacenter: Option<Name>,
    pub rack: Option<Name>,
    pub weight: Option<Weight>,
    pub max_clock_skew: Duration,
    /// How long hints are kept for a node that takes none. Zero keeps only the sloppy ones.
    pub hint_window: Duration,
    pub hint_quota_bytes: u64,
    pub repair_interval: Duration,
    /// When routine repairs may run. Those that follow a fault do not wait for it.
    pub repair_window: Option<DailyWindow>,
    pub engine: ringkv_engine::Options,
    /// A shard's bound on each of: admitted requests, clients' frames on their way in, and unsent bytes.
    /// Peers' frames, and hints on their way to the disk, each get half as much.
    pub queue_bytes_max: usize,
}

/// What is left out is taken from the last run, or else derived from the client address.
#[derive(Clone, Copy, Debug, Default)]
pub struct Listen {
    pub client: Option<SocketAddr>,
    pub peer: Option<SocketAddr>,
    pub http: Option<SocketAddr>,
    pub advertise: Option<SocketAddr>,
    pub peer_advertise: Option<SocketAddr>,
    pub security: Security,
}

/// Whether a node uses TLS and asks for tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Security {
    /// If any of its addresses is beyond loopback, or it did in its last run.
    #[default]
    AsNeeded,
    On,
    Off,
}

#[derive(Clone, Debug)]
pub struct Join {
    /// The client address of any member.
    pub address: SocketAddr,
    pub secret: Secret,
    /// The address or id of a dead member whose place it takes.
    pub replaces: Option<String>,
}

/// The same hours of every day, in UTC. It may run over midnight.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DailyWindow {
    start_minute: u64,
    minutes: u64,
}

impl Config {
    /// Divides `memory_bytes`, at least [`MEMORY_PER_SHARD_BYTES_MIN`] a shard, among its uses.
    pub fn new(dir: PathBuf, shards: u16, memory_bytes: usize) -> Self {
        let shard_bytes = memory_bytes / usize::from(shards);
        assert!(shard_bytes >= MEMORY_PER_SHARD_BYTES_MIN);
        let queue_bytes_max = shard_bytes / 20;
        let engine_bytes = shard_bytes - SHARD_OVERHEAD_BYTES - 4 * queue_bytes_max;
        Self {
            dir,
            listen: Listen::default(),
            join: None,
            accepts_old_copy: false,
            shards,
            datacenter: None,
            rack: None,
            weight: None,
            max_clock_skew: Duration::from_secs(5),
            hint_window: 3 * HOUR,
            hint_quota_bytes: 16 << 30,
            repair_interval: 24 * HOUR,
            repair_window: None,
            engine: ringkv_engine::Options::with_memory(engine_bytes),
            queue_bytes_max,
        }
    }

    /// The placement of a node that joins through `contact`, and the member that it replaces.
    pub fn place_in(
        &self,
        cluster: &Cluster,
        contact: &Member,
    ) -> Result<(Placement, Option<NodeId>), String> {
        let replaces = self.join.as_ref().and_then(|join| join.replaces.as_deref());
        let old = replaces.map(|name| cluster.full_member_named(name)).transpose()?;
        let nearby = || Placement {
            datacenter: contact.placement.datacenter.clone(),
            ..Placement::default()
        };
        Ok((
            self.placement(old.map_or_else(nearby, |old| old.placement.clone())),
            old.map(|old| old.id),
        ))
    }

    pub(crate) fn placement(&self, last: Placement) -> Placement {
        Placement {
            datacenter: self.datacenter.clone().unwrap_or(last.datacenter),
            rack: self.rack.clone().or(last.rack),
            weight: self.weight.unwrap_or(last.weight),
        }
    }
}

impl DailyWindow {
    pub(crate) fn contains(self, time: Timestamp) -> bool {
        (time.0 / 60_000_000 + DAY_MINUTES - self.start_minute) % DAY_MINUTES < self.minutes
    }
}

impl FromStr for DailyWindow {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let minute = |time: &str| {
            let (hour, minute) = time.trim().split_once(':')?;
            let [hour, minute] = [hour.parse::<u8>().ok()?, minute.parse().ok()?].map(u64::from);
            Some(hour * 60 + minute).filter(|&total| minute < 60 && total <= DAY_MINUTES)
        };
        let window = || {
            let (start, end) = text.split_once('-')?;
            let start_minute = minute(start)?;
            let minutes = (minute(end)? + DAY_MINUTES - start_minute) % DAY_MINUTES;
            (minutes > 0).then_some(Self { start_minute, minutes })
        };
        window().ok_or("give two different times of day in UTC, such as 01:00-05:30")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_window_may_run_over_midnight() {
        let window: DailyWindow = "22:30-4:00".parse().unwrap();
        let at = |minute: u64| window.contains(Timestamp((9 * DAY_MINUTES + minute) * 60_000_000));
        assert_eq!([1349, 1350, 0, 239, 240].map(at), [false, true, true, true, false]);
        for bad in ["", "1-5", "01:00-01:00", "01:60-02:00", "25:00-02:00"] {
            assert!(bad.parse::<DailyWindow>().is_err(), "{bad}");
        }
    }
}
