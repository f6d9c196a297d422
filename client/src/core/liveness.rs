//! Opening and closing links, and telling a silent node from a busy one.
//!
//! 1. A link that owes answers and says nothing for the node's patience is pinged.
//! 2. If that too goes unanswered, the node is silent. It gets no new requests, and those that it
//!    holds are tried elsewhere, while its own answers are still taken.
//! 3. It is up again when it answers a ping or greets a new link.

use std::fmt::Display;
use std::mem;
use std::time::Duration;

use ringkv_wire::handshake::{Hello, Purpose};

use super::link::{Alarm, Link, Ping};
use super::node::Health;
use super::{Action, Core, LinkId, NEVER, Now};
use crate::Credentials;

const NO_ANSWER: &str = "it does not answer";

impl<T> Core<T> {
    /// The node's link to this shard, which is dialled if there is none.
    pub(super) fn link_to(&mut self, now: Now, node: usize, shard: u16) -> usize {
        if let Some(index) = self.nodes[node].links[usize::from(shard)] {
            return index;
        }
        let id = LinkId { index: self.links.vacant_key(), serial: self.next_serial() };
        let address = self.nodes[node].dial_address();
        let Credentials { trust, token } = &self.config.credentials;
        let tls = trust.as_ref().map(|trust| trust.dial(address.ip()));
        let hello = Hello {
            cluster: self.cluster().map(|cluster| cluster.id),
            node: self.nodes[node].id,
            purpose: Purpose::Client { shard, token: token.clone().filter(|_| tls.is_some()) },
        };
        self.links.insert(Link::new(id, node, address, &hello, tls, now.monotonic));
        self.nodes[node].links[usize::from(shard)] = Some(id.index);
        self.actions.push_back(Action::Connect(id, address));
        self.arm(id.index);
        id.index
    }

    /// Asks for a sign of life, unless the node's back-off says to wait.
    pub(super) fn probe(&mut self, now: Now, node: usize) {
        if self.nodes[node].probe_at <= now.monotonic {
            self.postpone_probe(now, node);
            let index = self.link_to(now, node, 0);
            self.ping(now, index);
        }
    }

    fn postpone_probe(&mut self, now: Now, node: usize) {
        self.nodes[node].probe_at = now.monotonic + self.jittered(self.nodes[node].redial_wait());
    }

    pub(super) fn ping(&mut self, now: Now, index: usize) {
        let link = &mut self.links[index];
        if link.welcome.is_none() || link.ping != Ping::None {
            return;
        }
        if link.is_idle() {
            link.restart_quiet(now.monotonic);
        }
        let wait = self.nodes[link.node].patience() + link.backlog_allowance();
        link.ping =
            Ping::Wanted { overdue_at: now.monotonic + wait, stream_sent: link.stream_sent };
        self.announce(index);
        self.arm(index);
    }

    pub(super) fn announce(&mut self, index: usize) {
        let link = &mut self.links[index];
        if link.welcome.is_some() && !mem::replace(&mut link.announced, true) {
            self.actions.push_back(Action::Send(link.id));
        }
    }

    fn next_alarm(&self, index: usize) -> (Duration, Alarm) {
        let link = &self.links[index];
        link.next_alarm(self.nodes[link.node].patience())
    }

    pub(super) fn arm(&mut self, index: usize) {
        self.watch_at = self.watch_at.min(self.next_alarm(index).0);
    }

    pub(super) fn watch_links(&mut self, now: Now) {
        self.watch_at = NEVER;
        for index in 0..self.links.capacity() {
            if !self.links.contains(index) {
                continue;
            }
            match self.next_alarm(index) {
                (at, _) if at > now.monotonic => {}
                (_, Alarm::Ping) => self.ping(now, index),
                _ if self.links[index].is_draining() => {
                    self.links[index].overdue_since = None;
                    self.links[index].ping = Ping::None;
                    self.ping(now, index);
                }
                (_, Alarm::Overdue) => {
                    let link = &mut self.links[index];
                    link.overdue_since = Some(now.monotonic);
                    self.nodes[link.node].health = Health::Silent;
                    self.nodes[link.node].trouble = Some(format!("{}: {NO_ANSWER}", link.address));
                    self.stir(now);
                }
                (_, Alarm::Close) => {
                    self.fail_link(now, index, Health::Silent, NO_ANSWER);
                    continue;
                }
            }
            self.arm(index);
        }
    }

    pub(super) fn revive(&mut self, now: Now, node: usize) {
        let node = &mut self.nodes[node];
        let overdue = |&link: &usize| self.links[link].overdue_since.is_some();
        if node.health != Health::Up && !node.links.iter().flatten().any(overdue) {
            node.health = Health::Up;
            self.stir(now);
        }
    }

    pub(super) fn fail_link(
        &mut self,
        now: Now,
        index: usize,
        health: Health,
        reason: impl Display,
    ) {
        let alone = self.member_count() == 1;
        let link = &self.links[index];
        self.nodes[link.node].trouble = Some(format!("{}: {reason}", link.address));
        let (node_index, node) = (link.node, &mut self.nodes[link.node]);
        // Where there are others, a seed address may lead to any of them, as a balancer's does.
        if link.welcome.is_none() && !alone {
            node.seed_address = None;
        }
        node.health = health;
        self.postpone_probe(now, node_index);
        self.nodes[node_index].failures = self.nodes[node_index].failures.saturating_add(1);
        self.drop_link(now, index);
    }

    /// Closes a link and ends its attempts.
    pub(super) fn drop_link(&mut self, now: Now, index: usize) {
        let link = self.links.remove(index);
        for slot in &mut self.nodes[link.node].links {
            slot.take_if(|other| *other == index);
        }
        for (_, operation) in &mut self.operations {
            while let Some(at) = operation.attempts.iter().position(|a| a.link == index) {
                // A node does nothing with a frame that lacks its last byte.
                let end = operation.attempts.remove(at).stream_end;
                let left = end.is_some_and(|end| end <= link.stream_sent);
                operation.maybe_applied |= left && operation.is_change();
            }
        }
        self.actions.push_back(Action::Close(link.id));
        self.stir(now);
    }
}
