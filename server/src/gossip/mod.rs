//! Who is alive, with no I/O: time and chance are arguments.
//!
//! Each round a node raises its own heartbeat and swaps all that it knows with a few random peers.
//! A heartbeat is a plain count. A restarted node hears its old one from its peers and goes on from
//! there, so no clock is involved.

mod detector;

use std::time::Duration;

use ringkv_wire::peer::{Mark, Rumours};
use ringkv_wire::status::Health;
use ringkv_wire::{Cluster, Epoch, NodeId, Timestamp};

use self::detector::{Detector, REJOINING_MIN};

pub const ROUND: Duration = Duration::from_millis(500);
const FAN_OUT: usize = 3;
/// How long a node holds itself to be REJOINING after a peer last said so.
const BEHIND: Duration = Duration::from_millis(1200);

#[derive(Debug)]
pub struct Gossip {
    me: NodeId,
    epoch: Epoch,
    /// In the order of the epoch's members.
    members: Vec<Known>,
    round_at: Duration,
    just_started_until: Duration,
    behind_until: Duration,
}

#[derive(Clone, Debug)]
struct Known {
    id: NodeId,
    /// Zero until one is heard of.
    heartbeat: u32,
    detector: Detector,
}

impl Gossip {
    /// A node that has just joined has missed nothing, and knows that the others are up.
    pub fn new(me: NodeId, cluster: &Cluster, is_restart: bool, now: Duration) -> Self {
        let is_back = is_restart && cluster.members.len() > 1;
        let until = |time| if is_back { now + time } else { now };
        let mut gossip = Self {
            me,
            epoch: cluster.epoch,
            members: Vec::new(),
            round_at: now,
            just_started_until: until(REJOINING_MIN),
            behind_until: until(BEHIND),
        };
        gossip.adopt(cluster, now);
        for known in gossip.members.iter_mut().filter(|_| is_back) {
            known.detector.enter(Health::Suspected, now);
        }
        gossip
    }

    pub fn adopt(&mut self, cluster: &Cluster, now: Duration) {
        let fresh = |id| Known { id, heartbeat: 0, detector: Detector::new(Health::Healthy, now) };
        let known = |id| self.place_of(id).map_or_else(|| fresh(id), |at| self.members[at].clone());
        self.members = cluster.members.iter().map(|member| known(member.id)).collect();
        self.epoch = cluster.epoch;
    }

    /// Judges every peer, and picks those to swap rumours with.
    pub fn round(
        &mut self,
        now: Duration,
        is_owed_hints: impl Fn(NodeId) -> bool,
        mut random: impl FnMut() -> u64,
    ) -> Vec<NodeId> {
        let pause = (now - std::mem::replace(&mut self.round_at, now)).saturating_sub(ROUND);
        let (mut up, mut down) = (Vec::new(), Vec::new());
        for Known { id, heartbeat, detector } in &mut self.members {
            if *id == self.me {
                *heartbeat = heartbeat.saturating_add(1);
                continue;
            }
            if pause > ROUND / 4 {
                detector.discount(pause, now);
            }
            detector.judge(now, is_owed_hints(*id));
            if detector.health == Health::Down { down.push(*id) } else { up.push(*id) }
        }
        let mut draw = |from: &mut Vec<NodeId>| {
            (!from.is_empty()).then(|| from.swap_remove((random() % from.len() as u64) as usize))
        };
        let mut chosen = Vec::from_iter((0..FAN_OUT).filter_map(|_| draw(&mut up)));
        // Without it, the two sides of a healed partition would never meet again.
        chosen.extend(draw(&mut down));
        chosen
    }

    pub fn rumours_for(
        &self,
        peer: NodeId,
        now: Duration,
        clock: Timestamp,
        mark: Mark,
    ) -> Rumours {
        Rumours {
            from: self.me,
            epoch: self.epoch,
            heartbeats: self.members.iter().map(|known| known.heartbeat).collect(),
            clock,
            mark,
            has_just_started: now < self.just_started_until,
            // A joiner that this node has yet to learn of has missed nothing.
            you_are_behind: self.place_of(peer).is_some()
                && matches!(self.health(peer, now), Health::Down | Health::Rejoining),
        }
    }

    pub fn absorb(&mut self, rumours: &Rumours, now: Duration) {
        if rumours.you_are_behind {
            self.behind_until = now + BEHIND;
        }
        let heartbeats = rumours.heartbeats.iter().filter(|_| rumours.epoch == self.epoch);
        for (known, &heartbeat) in self.members.iter_mut().zip(heartbeats) {
            // The first that is heard of may be the last of a node long dead.
            if (1..heartbeat).contains(&known.heartbeat) {
                known.detector.beat(now);
            }
            known.heartbeat = known.heartbeat.max(heartbeat);
        }
        self.hear(rumours.from, now);
        if let Some(at) = self.place_of(rumours.from).filter(|_| rumours.has_just_started) {
            self.members[at].detector.enter(Health::Rejoining, now);
        }
    }

    /// Takes any answer from `peer` as a sign of life.
    pub fn hear(&mut self, peer: NodeId, now: Duration) {
        if let Some(at) = self.place_of(peer) {
            self.members[at].detector.hear(now);
        }
    }

    pub fn health(&self, node: NodeId, now: Duration) -> Health {
        self.place_of(node).map_or(Health::Down, |at| self.health_of(&self.members[at], now))
    }

    /// Of every member, in their order.
    pub fn healths(&self, now: Duration) -> impl Iterator<Item = (NodeId, Health)> {
        self.members.iter().map(move |known| (known.id, self.health_of(known, now)))
    }

    fn health_of(&self, known: &Known, now: Duration) -> Health {
        match known.id == self.me {
            true if now < self.behind_until => Health::Rejoining,
            true => Health::Healthy,
            false => known.detector.health,
        }
    }

    fn place_of(&self, node: NodeId) -> Option<usize> {
        self.members.iter().position(|known| known.id == node)
    }
}
