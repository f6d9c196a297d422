//! What a node measures of itself, for metrics, `top` and `slow`. Counts are since it started.

use std::net::SocketAddr;
use std::time::Duration;

use rkyv::{Archive, Deserialize, Serialize};

use crate::status::{Health, NodeReport};
use crate::{Histogram, TableId, Timestamp};

/// So much of a key is reported.
pub const KEY_BYTES_SHOWN: usize = 128;
/// A disk or a peer in the same datacenter whose median is above this is called slow.
const SLOW: Duration = Duration::from_millis(5);
/// A core that is so late even once has been stopped, swapped out or starved.
pub const PAUSE: Duration = Duration::from_millis(100);
/// A key is called hot from this share of its shard's requests, if there are so many a second.
const HOT_SHARE: f64 = 0.1;
const HOT_RATE: f64 = 50.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub enum RequestKind {
    Get,
    /// A put, a delete or a batch in an `lww` table.
    Write,
    Update,
    Scan,
    Lookup,
}

/// What a request was waiting for. Its stages add up to its whole time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub enum Stage {
    /// Its turn on its core, once it has been read.
    Queue,
    Peers,
    LogSync,
    DiskRead,
}

impl RequestKind {
    pub const NAMES: [&str; 5] = ["get", "write", "update", "scan", "lookup"];
}

impl Stage {
    pub const NAMES: [&str; 4] = ["queue", "peers", "log_sync", "disk_read"];
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub struct Vitals {
    /// On the node's monotonic clock.
    pub at: Duration,
    pub report: NodeReport,
    pub shards: Vec<ShardVitals>,
    /// Of every member, as this node sees them.
    pub healths: Vec<Health>,
    /// Since the least recently compared of its slices was.
    pub repair_age: Duration,
    pub repair_interval: Duration,
    pub disk_total_bytes: u64,
    pub disk_free_bytes: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub struct ShardVitals {
    /// By kind. A get that never waits counts as taking no time.
    pub requests: [Histogram; 5],
    pub stages: [Histogram; 4],
    pub failures: u64,
    /// Refused at once for want of room.
    pub overloads: u64,
    /// How late a timer fires while there are requests: how long they wait to be read.
    pub delays: Histogram,
    pub peers: Vec<PeerVitals>,
    pub queued_bytes: u64,
    pub unsent_bytes: u64,
    pub engine: EngineVitals,
    pub hot_keys: Vec<HotKey>,
    pub slowest: Vec<SlowRequest>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub struct EngineVitals {
    pub log_syncs: Histogram,
    pub disk_reads: Histogram,
    /// Gets that were answered from memory, and those that went to the files.
    pub cache_hits: u64,
    pub cache_misses: u64,
    /// Compaction's debt: how many files a read may have to consult, and what is dead in them.
    pub runs: u64,
    pub garbage_bytes: u64,
    /// How long commits have been held back for that debt.
    pub stalled: Duration,
    pub is_damaged: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub struct PeerVitals {
    pub address: SocketAddr,
    pub is_remote: bool,
    /// A sample of its calls, from the request to the answer.
    pub calls: Histogram,
}

/// A partition that was often asked for in the last seconds.
#[derive(Clone, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub struct HotKey {
    pub table: TableId,
    pub key: Vec<u8>,
    /// An estimate that errs low, out of `of_requests` that the shard had in `during`.
    pub requests: u64,
    pub of_requests: u64,
    pub during: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub struct SlowRequest {
    pub ended_at: Timestamp,
    pub kind: RequestKind,
    pub table: TableId,
    /// Empty for a lookup or a scan of a whole table.
    pub key: Vec<u8>,
    pub stages: [Duration; 4],
    /// The one that it waited for longest.
    pub peer: Option<SocketAddr>,
    pub has_failed: bool,
    /// What else its core was doing when it ended.
    pub beside: Vec<String>,
}

impl HotKey {
    pub fn rate(&self) -> f64 {
        self.requests as f64 / self.during.as_secs_f64().max(1.0)
    }

    pub fn share(&self) -> f64 {
        self.requests as f64 / self.of_requests.max(1) as f64
    }
}

impl SlowRequest {
    pub fn took(&self) -> Duration {
        self.stages.iter().sum()
    }
}

impl ShardVitals {
    fn subtract(&mut self, earlier: &Self) {
        let (engine, was) = (&mut self.engine, &earlier.engine);
        let pairs = self
            .requests
            .iter_mut()
            .zip(&earlier.requests)
            .chain(self.stages.iter_mut().zip(&earlier.stages));
        let more = [
            (&mut self.delays, &earlier.delays),
            (&mut engine.log_syncs, &was.log_syncs),
            (&mut engine.disk_reads, &was.disk_reads),
        ];
        let peers = self.peers.iter_mut().filter_map(|peer| {
            let was = earlier.peers.iter().find(|it| it.address == peer.address)?;
            Some((&mut peer.calls, &was.calls))
        });
        pairs.chain(more).chain(peers).for_each(|(now, was)| *now = now.since(was));
        for (now, was) in [
            (&mut self.failures, earlier.failures),
            (&mut self.overloads, earlier.overloads),
            (&mut engine.cache_hits, was.cache_hits),
            (&mut engine.cache_misses, was.cache_misses),
        ] {
            *now = now.saturating_sub(was);
        }
        engine.stalled = engine.stalled.saturating_sub(was.stalled);
    }
}

impl Vitals {
    /// Its shards' counts are then those of the time between the two, whose length is in `at`.
    #[must_use]
    pub fn since(mut self, earlier: &Self) -> Self {
        self.at = self.at.saturating_sub(earlier.at);
        self.shards.iter_mut().zip(&earlier.shards).for_each(|(now, was)| now.subtract(was));
        self
    }

    pub fn summed(&self, part: impl Fn(&ShardVitals) -> &Histogram) -> Histogram {
        self.shards.iter().map(part).sum()
    }

    pub fn peers(&self) -> Vec<PeerVitals> {
        let mut all = Vec::from_iter(self.shards.iter().flat_map(|shard| &shard.peers));
        all.sort_by_key(|peer| peer.address);
        let summed = |same: &[&PeerVitals]| PeerVitals {
            calls: same.iter().map(|it| &it.calls).sum(),
            ..*same[0]
        };
        all.chunk_by(|a, b| a.address == b.address).map(summed).collect()
    }

    /// What stands out, as sentences. They may hold users' keys.
    pub fn findings(&self) -> Vec<String> {
        let slow = |times: &Histogram| times.quantile(0.5).filter(|median| *median > SLOW);
        let mut found = Vec::new();
        for (what, times) in [
            ("log syncs", self.summed(|it| &it.engine.log_syncs)),
            ("reads", self.summed(|it| &it.engine.disk_reads)),
        ] {
            found.extend(
                slow(&times).map(|median| format!("slow disk: its {what} take {median:.1?}")),
            );
        }
        for PeerVitals { address, calls, .. } in
            self.peers().into_iter().filter(|peer| !peer.is_remote)
        {
            found.extend(
                slow(&calls)
                    .map(|median| format!("slow peer: {address} takes {median:.1?} to answer it")),
            );
        }
        for (index, shard) in self.shards.iter().enumerate() {
            found.extend(
                slow(&shard.delays).map(|median| {
                    format!("busy core: requests wait {median:.1?} for shard {index}")
                }),
            );
            let pause = shard.delays.quantile(1.0).filter(|longest| *longest > PAUSE);
            found.extend(pause.map(|pause| {
                format!("pauses: shard {index} stood still for about {pause:.1?}; look for a stopped, swapping or starved process")
            }));
            if shard.engine.stalled > self.at / 10 {
                found.push(format!("compaction debt: shard {index} is slowing its writes"));
            }
            for hot in shard
                .hot_keys
                .iter()
                .filter(|hot| hot.share() >= HOT_SHARE && hot.rate() >= HOT_RATE)
            {
                let (key, percent) = (String::from_utf8_lossy(&hot.key), 100.0 * hot.share());
                found.push(format!(
                    "hot key: {key:?} is {percent:.0}% of the requests to shard {index}"
                ));
            }
        }
        found
    }
}
