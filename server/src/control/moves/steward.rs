//! Starts and ends moves, and aborts the join of a node that has gone silent.
//!
//! The first member that is up does it. Each step is an epoch, so two stewards at once do no harm.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use ringkv_env::Env;
use ringkv_wire::peer::{ControlReply, ControlRequest, Share};
use ringkv_wire::status::Health;
use ringkv_wire::{Level, Move, NodeId, Order};

use crate::control::Control;
use crate::control::change::Change;
use crate::control::proposer::STEP_TIMEOUT;
use crate::units::Unit;
use crate::view::View;

const PAUSE_MIN: Duration = Duration::from_millis(2);
const PAUSE_MAX: Duration = Duration::from_secs(1);
/// So many more members step in, one after another, while an epoch stands this long.
const DEPUTIES: usize = 2;
const DEPUTY_PATIENCE: Duration = Duration::from_secs(5);
/// How long a joiner may be DOWN and still go on where it stopped.
const JOINER_PATIENCE: Duration = Duration::from_secs(600);

/// Whether some rows can be neither read nor written without it.
fn is_indispensable(view: &View, node: NodeId) -> bool {
    let is_tight = |unit: &Unit| {
        view.by_datacenter(&unit.next).values().any(|new| {
            new.iter().any(|&member| view.member(member).id == node)
                && Level::Quorum.needed(new.len()) == new.len()
        })
    };
    view.units().iter().any(is_tight)
}

/// The nodes that have a part in the moves under way.
pub(in crate::control) fn awaited_in(view: &View) -> BTreeSet<NodeId> {
    let movers = view.units().iter().flat_map(Unit::movers).map(|mover| view.member(mover).id);
    let draining = view.cluster.moving.iter().filter(|step| step.casualty().is_none());
    movers.chain(draining.filter_map(Move::leaver)).collect()
}

impl<E: Env> Control<E> {
    pub(super) async fn keep_steering(self: Rc<Self>) {
        let mut down_since = BTreeMap::new();
        loop {
            let view = self
                .installed
                .wait_for(|| Some(self.view()).filter(|view| view.cluster.moves().next().is_some()))
                .await;
            let (since, mut pause) = (self.env.now(), PAUSE_MIN);
            while self.is_current(&view) {
                let abort = self
                    .overdue_join(&view, &mut down_since)
                    .map(|join| Change::Order(Order::Abort(join)));
                let up = view.cluster.full_members().filter(|member| self.is_up(member.id));
                let rank = up.take(1 + DEPUTIES).position(|member| member.id == self.identity.node);
                if rank.is_some_and(|rank| self.env.now() >= since + DEPUTY_PATIENCE * rank as u32)
                    && let Some(change) =
                        if abort.is_some() { abort } else { self.next_step(&view).await }
                    && let Err(failure) = self.propose(&change, self.env.now() + STEP_TIMEOUT).await
                {
                    tracing::debug!("a move cannot take its next step yet: {failure}");
                }
                self.rest_in(&view, self.env.now() + pause).await;
                pause = PAUSE_MAX.min(pause * 3 / 2);
            }
        }
    }

    fn overdue_join(
        &self,
        view: &View,
        down_since: &mut BTreeMap<NodeId, Duration>,
    ) -> Option<Move> {
        let now = self.env.now();
        down_since
            .retain(|&node, _| view.place_of(node).is_some() && self.health(node) == Health::Down);
        let is_overdue = |step: &&Move| {
            step.joiner().filter(|&node| self.health(node) == Health::Down).is_some_and(|node| {
                now - *down_since.entry(node).or_insert(now) > JOINER_PATIENCE
                    || is_indispensable(view, node)
            })
        };
        view.cluster.moves().find(is_overdue).cloned()
    }

    async fn next_step(self: &Rc<Self>, view: &View) -> Option<Change> {
        let (cluster, shares) = (&view.cluster, self.shares(view).await);
        let is_manned = |step: &&Move| step.joiner().is_none_or(|node| shares.contains_key(&node));
        let mut ready = cluster.queued.iter().filter(is_manned);
        if let Some(replacement) = ready.clone().find(|step| step.casualty().is_some()) {
            return Some(Change::Start(replacement.clone()));
        }
        if cluster.moving.is_empty() {
            // A node that is still deleting would refuse the slices that it gains.
            let are_clean = shares.values().all(|share| share.is_clean);
            return ready
                .next()
                .filter(|step| are_clean || step.joiner().is_some())
                .cloned()
                .map(Change::Start);
        }
        let are_done =
            awaited_in(view).iter().all(|node| shares.get(node).is_some_and(|share| share.is_done));
        // No order should lead there, but the old replicas would delete the only copies.
        let is_orphan = |unit: &Unit| {
            unit.next.is_empty()
                && unit.replicas.iter().any(|&it| !cluster.is_removed(view.member(it).id))
        };
        (are_done && !view.units().iter().any(is_orphan))
            .then_some(Change::Finish(cluster.placement_epoch))
    }

    /// Of those that answer and are in this placement.
    async fn shares(self: &Rc<Self>, view: &View) -> BTreeMap<NodeId, Share> {
        let up = view.cluster.members.iter().filter(|member| self.is_up(member.id));
        let (replies, mut shares) = (self.ask_all(up, &ControlRequest::Share), BTreeMap::new());
        while let Ok((member, reply)) = replies.recv().await {
            match reply {
                ControlReply::Share(share)
                    if share.placement_epoch == view.cluster.placement_epoch =>
                {
                    shares.insert(member.id, share);
                }
                ControlReply::Share(_) => self.notice_other_epoch(),
                _ => {}
            }
        }
        shares
    }
}
