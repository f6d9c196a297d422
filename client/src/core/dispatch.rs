//! Where an operation goes next, and when it gives up.
//!
//! An operation works in rounds. In a round it asks the best node that has not declined it, up to
//! three of them, without a pause. Between rounds it backs off.

use std::mem;
use std::time::Duration;

use ringkv_wire::{Name, Replicas, Slice};

use super::hedge::LAG_MIN;
use super::node::{Health, Node};
use super::operation::{Attempt, AttemptId, Refresh, Work, declined_bit};
use super::{Core, NEVER, Now, Output};
use crate::{Error, ErrorKind};

/// Attempts of one operation that may be out at once, and nodes that may decline it in a round.
const ATTEMPTS_MAX: usize = 3;
/// The pauses before these rounds add up to between 0.31 and 0.62 seconds.
const RETRY_ROUNDS_MAX: u8 = 5;
const BACKOFF_MIN: Duration = Duration::from_millis(20);
/// A sweep visits every operation, so timers that are closer than this share one.
const SWEEP_INTERVAL_MIN: Duration = Duration::from_millis(1);
/// How many nodes an error names.
const TROUBLES_SHOWN_MAX: usize = 3;

impl<T> Core<T> {
    /// Gives the operation an attempt on a node that is up, if it lacks one and may have another.
    pub(super) fn advance(&mut self, now: Now, key: usize) {
        let operation = &mut self.operations[key];
        if !operation.attempts.is_empty() {
            let is_up = |a: &Attempt| self.nodes[self.links[a.link].node].health == Health::Up;
            let objected = operation.objection.is_some();
            operation.attempts.retain(|a| a.stream_end.is_some() || !objected && is_up(a));
            let exclusive =
                objected || operation.work.is_for_one_node() || operation.work.is_unrepeatable();
            let allowed = if exclusive { 1 } else { ATTEMPTS_MAX };
            if operation.attempts.len() >= allowed || operation.attempts.iter().any(is_up) {
                return;
            }
        }
        if operation.maybe_applied && operation.work.is_unrepeatable() {
            let cause = match operation.work {
                Work::Admin(_) => "it was not confirmed",
                _ => "it was not confirmed, and is not safe to repeat",
            };
            return self.fail(key, ErrorKind::Unknown, cause);
        }
        if let Some(objection) = operation.objection.take()
            && !self.meet_objection(now, key, objection)
        {
            return;
        }
        if !self.resolve(key) {
            return;
        }
        match self.choose_link(now, key) {
            Some(link) => self.start_attempt(now, key, link),
            None => self.end_round(now, key),
        }
    }

    pub(super) fn start_attempt(&mut self, now: Now, key: usize, link: usize) {
        self.sweep_at = self.sweep_at.min(now.monotonic + LAG_MIN);
        let id = AttemptId::new(key, self.next_serial());
        let operation = &mut self.operations[key];
        operation.attempts.push(Attempt { id, link, started_at: now.monotonic, stream_end: None });
        operation.retry_at = None;
        self.links[link].queue.push_back(id);
        self.announce(link);
    }

    /// Looks up what the operation names. Returns false if that ended it.
    fn resolve(&mut self, key: usize) -> bool {
        let operation = &mut self.operations[key];
        let Some(topology) = &self.topology else { return true };
        if operation.table_id.is_some() || operation.refresh == Refresh::Wanted {
            return true;
        }
        let cluster = &topology.cluster;
        let result = match (&operation.work, topology.table(operation.table())) {
            (Work::Describe, _) => Ok(Output::Cluster(cluster.clone())),
            (Work::Admin(_), _) => return true,
            (&Work::Locate(slice), Some(table)) => {
                let replicas = topology.ring.replicas(slice, &table.spec.replicas).into_iter();
                let members = replicas.map(|member| cluster.members[usize::from(member)].clone());
                Ok(Output::Replicas(members.collect()))
            }
            (work, Some(table))
                if work.is_local_in(&table.spec)
                    && !self.nodes[..cluster.members.len()].iter().any(|node| node.is_near) =>
            {
                let names = Vec::from_iter(cluster.datacenters().into_iter().map(Name::to_string))
                    .join(", ");
                let own = self.datacenter.as_ref().expect("otherwise every node is near");
                Err(Error::invalid(format!(
                    "no node is in this client's datacenter, {own}; the cluster has {names}"
                )))
            }
            (_, Some(table)) => {
                operation.work.set_table(table);
                operation.table_id = Some(table.id);
                return true;
            }
            (_, None) if operation.refresh == Refresh::NotAsked => {
                operation.refresh = Refresh::Wanted;
                return true;
            }
            (_, None) => {
                let message = cluster.table_named(operation.table()).expect_err("it is not listed");
                Err(Error::invalid(message))
            }
        };
        self.finish(key, result);
        false
    }

    /// The preferred node, else the best replica, else any node: all of them coordinate. Those in
    /// the client's datacenter come first, and no other may serve a local level.
    pub(super) fn choose_link(&mut self, now: Now, key: usize) -> Option<usize> {
        let operation = &self.operations[key];
        let topology = self.topology.as_ref()?;
        let (declined, only_preferred) = (operation.declined, operation.work.is_for_one_node());
        if declined != 0 && declined.count_ones() as usize >= ATTEMPTS_MAX {
            return None;
        }
        let slice = operation.work.key().map_or(Slice(0), |key| key.token().slice());
        let table =
            operation.table_id.and_then(|id| topology.cluster.table(id)).map(|table| &table.spec);
        let replicas =
            table.map(|table| topology.ring.replicas(slice, &table.replicas)).unwrap_or_default();
        let is_local = table.is_some_and(|table| operation.work.is_local_in(table));
        let preferred =
            operation.preferred.and_then(|id| self.nodes.iter().position(|n| n.id == Some(id)));

        if let Some(node) = preferred.filter(|&node| self.is_usable(now, node, declined)) {
            return Some(self.link_to(now, node, slice.shard(self.nodes[node].shards)));
        }
        if only_preferred {
            return None;
        }
        let sides: &[bool] = if is_local { &[true] } else { &[true, false] };
        let best = sides
            .iter()
            .find_map(|&is_near| self.best_replica(now, &replicas, slice, declined, is_near));
        best.or_else(|| sides.iter().find_map(|&is_near| self.any_link(now, declined, is_near)))
    }

    /// Weighs each replica's latency by the requests that its shard already holds. Replicas that
    /// are not connected are dialled for later requests, and are the last choice for this one.
    fn best_replica(
        &mut self,
        now: Now,
        replicas: &Replicas,
        slice: Slice,
        declined: u64,
        is_near: bool,
    ) -> Option<usize> {
        let mut best = None;
        for node in replicas.iter().map(|&member| usize::from(member)) {
            if self.nodes[node].is_near != is_near || !self.is_usable(now, node, declined) {
                continue;
            }
            let index = self.link_to(now, node, slice.shard(self.nodes[node].shards));
            let (link, node) = (&self.links[index], &mut self.nodes[node]);
            let score = (link.welcome.is_none(), (node.cost_nanos + 1) * (link.load() as u64 + 1));
            if link.load() == 0 {
                node.record_passed_over();
            }
            if best.is_none_or(|(best_score, _)| score < best_score) {
                best = Some((score, index));
            }
        }
        best.map(|(_, index)| index)
    }

    fn any_link(&mut self, now: Now, declined: u64, is_near: bool) -> Option<usize> {
        let count = self.member_count();
        let first = self.random.u32(..) as usize;
        let mut unconnected = None;
        for node in (0..count).map(|step| (first % count + step) % count) {
            if self.nodes[node].is_near == is_near && self.is_usable(now, node, declined) {
                match self.nodes[node].links[0] {
                    Some(index) if self.links[index].welcome.is_some() => return Some(index),
                    _ => unconnected = unconnected.or(Some(node)),
                }
            }
        }
        unconnected.map(|node| self.link_to(now, node, 0))
    }

    /// A node that is wanted and not up is probed, so an idle client dials nobody.
    fn is_usable(&mut self, now: Now, node: usize, declined: u64) -> bool {
        if self.nodes[node].has_left {
            return false;
        } else if self.nodes[node].health != Health::Up {
            self.probe(now, node);
            return false;
        }
        declined & declined_bit(node) == 0
    }

    fn end_round(&mut self, now: Now, key: usize) {
        if self.operations[key].retry_at.is_some() {
            return;
        }
        self.probe_seeds(now);
        let rounds = self.operations[key].rounds;
        if rounds >= RETRY_ROUNDS_MAX && self.is_hopeless(key) {
            return self.fail(key, ErrorKind::Refused, "no node could serve the request");
        }
        let backoff = BACKOFF_MIN * (1 << rounds.min(RETRY_ROUNDS_MAX - 1));
        let retry_at = now.monotonic + self.jittered(backoff);
        let operation = &mut self.operations[key];
        operation.rounds = rounds.saturating_add(1);
        operation.retry_at = Some(retry_at);
        self.sweep_at = self.sweep_at.min(retry_at);
    }

    /// Refusals are plain, but a silent node may be only slow, and gets until the deadline.
    fn is_hopeless(&self, key: usize) -> bool {
        let operation = &self.operations[key];
        let mut silent = self.candidates(key).filter(|node| node.health == Health::Silent);
        if operation.work.is_for_one_node() {
            // Its deadline may be weeks away, so it waits only until a link has timed out.
            return silent.all(|node| node.failures > 0);
        }
        operation.cause.is_some() || silent.next().is_none()
    }

    /// The nodes through which the operation could get on.
    fn candidates(&self, key: usize) -> impl Iterator<Item = &Node> {
        let operation = &self.operations[key];
        self.nodes.iter().filter(move |node| match (&self.topology, node.id) {
            (None, _) => true,
            (Some(_), None) => false,
            _ if node.has_left => false,
            (Some(_), id) => !operation.work.is_for_one_node() || id == operation.preferred,
        })
    }

    /// The seeds are asked at the start, and whenever every member has been lost: they may have
    /// moved.
    fn probe_seeds(&mut self, now: Now) {
        let count = self.member_count();
        let mut members = self.nodes[..count].iter().filter(|node| !node.has_left);
        if members.any(|node| node.health == Health::Up || node.failures == 0) {
            return;
        }
        for seed in count..self.nodes.len() {
            let address = self.nodes[seed].address;
            if self.nodes[..count].iter().all(|member| member.dial_address() != address) {
                self.probe(now, seed);
            }
        }
    }

    pub(super) fn sweep_operations(&mut self, now: Now) {
        let stirred = mem::take(&mut self.stirred);
        self.sweep_at = NEVER;
        let mut next = NEVER;
        for key in 0..self.operations.capacity() {
            let Some(operation) = self.operations.get_mut(key) else { continue };
            if operation.deadline <= now.monotonic {
                self.fail(key, ErrorKind::Refused, "the request timed out");
                continue;
            }
            let due = operation.retry_at.take_if(|at| *at <= now.monotonic).is_some();
            if due {
                operation.declined = 0;
            }
            if due || stirred {
                self.advance(now, key);
            }
            if let Some(operation) = self.operations.get(key) {
                next = next.min(operation.deadline).min(operation.retry_at.unwrap_or(NEVER));
                if self.hedge_if_lagging(now, key) {
                    next = next.min(now.monotonic + LAG_MIN);
                }
            }
        }
        self.sweep_at = self.sweep_at.min(next).max(now.monotonic + SWEEP_INTERVAL_MIN);
    }

    /// Every failure of an operation that may have had attempts ends here, so that none is called
    /// refused or invalid when it may have been applied.
    pub(super) fn fail(&mut self, key: usize, kind: ErrorKind, summary: &str) {
        let operation = &self.operations[key];
        let lost = self.candidates(key).filter(|node| node.health != Health::Up);
        let unreachable =
            operation.cause.is_none() && self.candidates(key).all(|node| node.health != Health::Up);
        let troubles: Vec<_> =
            lost.filter_map(|node| node.trouble.as_deref()).take(TROUBLES_SHOWN_MAX).collect();
        let message = match &operation.cause {
            Some(cause) if kind == ErrorKind::Invalid => cause.to_string(),
            Some(cause) => format!("{summary}: {cause}"),
            None if troubles.is_empty() => summary.to_owned(),
            // A node that refuses a connection says what to do about it.
            None if troubles[0].contains("; ") => format!("{summary}: {}", troubles[0]),
            None => format!(
                "{summary} ({}); check the address, and that the node is running",
                troubles.join("; ")
            ),
        };
        let error = if operation.may_be_applied() {
            let message = format!("the change may or may not have been made: {message}");
            Error::new(ErrorKind::Unknown, message)
        } else if unreachable {
            Error::unreachable(message)
        } else {
            Error::new(kind, message)
        };
        self.finish(key, Err(error));
    }
}
