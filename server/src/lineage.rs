//! Tells a node's directory from an older copy of it, which has forgotten writes and deletes that
//! the node acknowledged.
//!
//! 1. A node stores a new mark at each start and every minute, and only then gossips it.
//! 2. Its peers remember the last that they heard, and tell it back in every handshake.
//! 3. A node that is told a mark which it never made is an old copy, and talks to no peer again.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard};

use ringkv_wire::peer::Mark;
use ringkv_wire::{Cluster, NodeId};

const RUNS_MAX: usize = 64;
/// More marks than a node makes in its life.
const LIFETIME_MARKS: u64 = 1 << 32;

#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
pub(crate) struct Lineage {
    /// The last mark of each recent run, oldest first.
    own: VecDeque<Mark>,
    /// Marks up to this count are too old to judge.
    forgotten: u64,
    peers: BTreeMap<NodeId, Mark>,
    pub(crate) is_old_copy: bool,
    /// A peer has started anew, which must not be forgotten in a crash.
    #[serde(skip)]
    pub(crate) has_news: bool,
}

/// All cores take part in handshakes. No request waits for the lock.
#[derive(Clone, Debug, Default)]
pub(crate) struct SharedLineage(Arc<Mutex<Lineage>>);

impl SharedLineage {
    pub(crate) fn get(&self) -> MutexGuard<'_, Lineage> {
        self.0.lock().expect("nothing panics while it is held")
    }
}

impl Lineage {
    pub(crate) fn mark(&self) -> Mark {
        self.own.back().copied().unwrap_or_default()
    }

    pub(crate) fn advance(&mut self, run: u64) {
        let count = self.mark().count.max(self.forgotten).saturating_add(1);
        self.own.pop_back_if(|last| last.run == run);
        self.own.push_back(Mark { run, count });
        if self.own.len() > RUNS_MAX {
            self.forgotten = self.own.pop_front().unwrap_or_default().count;
        }
    }

    pub(crate) fn mark_of(&self, peer: NodeId) -> Mark {
        self.peers.get(&peer).copied().unwrap_or_default()
    }

    pub(crate) fn hear(&mut self, peer: NodeId, mark: Mark) {
        if mark.count > self.mark_of(peer).count {
            self.has_news |= self.peers.insert(peer, mark).is_none_or(|last| last.run != mark.run);
        }
    }

    pub(crate) fn forget_all_but(&mut self, cluster: &Cluster) {
        self.peers.retain(|&peer, _| cluster.member(peer).is_some());
    }

    /// Takes in what a peer last heard from this node, and says whether the node may go on.
    pub(crate) fn bears_out(&mut self, heard: Mark) -> bool {
        let is_own = |own: &Mark| own.run == heard.run && heard.count <= own.count;
        self.is_old_copy |= heard.count > self.forgotten && !self.own.iter().any(is_own);
        !self.is_old_copy
    }

    /// Makes this copy the node's true directory, whatever any peer has heard. The time puts it
    /// above an earlier start that overruled from the same copy.
    pub(crate) fn overrule(&mut self, wall_micros: u64) {
        let highest = self.mark().count.max(self.forgotten).max(wall_micros);
        self.forgotten = highest.saturating_add(LIFETIME_MARKS);
        self.own.clear();
        self.is_old_copy = false;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_knows_no_later_mark_however_long_it_runs_alone() {
        let mut original = Lineage::default();
        original.advance(1);
        let (copy, early) = (original.clone(), original.mark());
        for run in [1, 2] {
            original.advance(run);
            let mut copy = copy.clone();
            (0..100).for_each(|_| copy.advance(3));
            assert!(copy.bears_out(early) && !copy.bears_out(original.mark()));
            copy.overrule(0);
            assert!(copy.bears_out(original.mark()));
        }
        (10..200).for_each(|run| original.advance(run));
        assert!(original.bears_out(early) && original.own.len() == RUNS_MAX);
    }
}
