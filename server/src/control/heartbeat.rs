//! Runs gossip, and passes what it finds to the shards.
//!
//! It has its own connections and waits for no disk or shard, so nothing else can delay it.

use std::cell::Cell;
use std::rc::Rc;

use ringkv_env::Env;
use ringkv_wire::message::Failure;
use ringkv_wire::peer::{ControlReply, ControlRequest, Rumours};
use ringkv_wire::status::Health;
use ringkv_wire::{Member, NodeId, Timestamp};

use super::Control;
use super::calls::{CALL_TIMEOUT, Calls};
use crate::NodeError;
use crate::gossip::ROUND;
use crate::mail::Outlook;
use crate::transport::TransportError;

impl<E: Env> Control<E> {
    pub(super) fn health(&self, node: NodeId) -> Health {
        self.gossip.borrow().health(node, self.env.now())
    }

    pub(super) fn is_up(&self, node: NodeId) -> bool {
        self.health(node) < Health::Suspected
    }

    pub(super) fn trusted_time(&self) -> Result<Timestamp, Failure> {
        self.clocks.borrow().vouch(Timestamp(self.env.wall_micros()), || self.env.now(), || false)
    }

    pub(super) async fn keep_gossiping(self: Rc<Self>) {
        let calls = Rc::new(Calls::new(self.env.clone(), self.identity.clone()));
        loop {
            let (now, view) = (self.env.now(), self.view());
            let is_owed = |node| self.needs.borrow().owed.contains(&node);
            let chosen = self.gossip.borrow_mut().round(now, is_owed, || self.env.random());
            for member in chosen.into_iter().filter_map(|node| view.cluster.member(node)) {
                self.spawn(self.clone().swap_rumours(calls.clone(), member.clone()));
            }
            self.clocks.borrow_mut().forget_old(now);
            calls.forget_all_but(&view.cluster);
            self.calls.forget_all_but(&view.cluster);
            self.gossiped.notify();
            self.env.sleep_until(now + ROUND).await;
        }
    }

    async fn swap_rumours(self: Rc<Self>, calls: Rc<Calls<E>>, member: Member) {
        let (asked_at, ours) =
            (self.env.now(), ControlRequest::Gossip(self.rumours_for(member.id)));
        let reply = calls.call(&member, &ours, CALL_TIMEOUT, &Cell::default()).await;
        if let Err(TransportError::OldCopy) = reply {
            self.gossiped.notify();
        } else if let Ok(ControlReply::Gossip(theirs)) = reply {
            self.clocks.borrow_mut().record(member.id, theirs.clock, asked_at, self.env.now());
            self.absorb(&theirs);
            // It may know no other member that is up.
            if theirs.epoch != self.view().cluster.epoch {
                self.compare_epochs([&member].into_iter()).await;
            }
        }
    }

    pub(super) fn rumours_for(&self, peer: NodeId) -> Rumours {
        let (clock, mark) = (Timestamp(self.env.wall_micros()), self.identity.lineage.get().mark());
        self.gossip.borrow().rumours_for(peer, self.env.now(), clock, mark)
    }

    pub(super) fn absorb(&self, rumours: &Rumours) {
        self.identity.lineage.get().hear(rumours.from, rumours.mark);
        self.gossip.borrow_mut().absorb(rumours, self.env.now());
        self.gossiped.notify();
    }

    fn healths(&self) -> Vec<(NodeId, Health)> {
        self.gossip.borrow().healths(self.env.now()).collect()
    }

    /// Once a round, and as soon as a node's health changes.
    pub(super) async fn keep_pulsing(self: Rc<Self>) {
        let mut told = self.healths();
        let has_witnesses = || self.clocks.borrow().witnesses() > 0;
        while let (had_witnesses, Ok(_)) = (has_witnesses(), self.pulse().await) {
            let news = self
                .gossiped
                .wait_until(|| self.healths() != told || has_witnesses() != had_witnesses);
            self.env.before(self.env.now() + ROUND, news).await;
            let before = std::mem::replace(&mut told, self.healths());
            for (&(node, health), _) in told.iter().zip(before).filter(|(now, was)| *now != was) {
                if let Some(member) = self.view().cluster.member(node) {
                    tracing::info!("{} is {health}", member.address);
                }
            }
        }
    }

    /// Brings `needs` up to date, and says whether sloppy hints are held.
    pub(super) async fn pulse(&self) -> Result<bool, NodeError> {
        let outlook = Outlook { healths: self.healths(), clocks: self.clocks.borrow().clone() };
        let mut needs = self.shards.pulse(outlook).await?;
        needs.missed.append(&mut self.needs.borrow_mut().missed);
        self.needs.replace(needs);
        Ok(self.needs.borrow().holds_sloppy_hints)
    }
}
