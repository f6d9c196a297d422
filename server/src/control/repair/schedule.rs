//! When a node repairs unasked: as a routine, after it has missed writes, and on finding damage.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use ringkv_env::Env;
use ringkv_wire::peer::{ControlReply, ControlRequest};
use ringkv_wire::status::Health;
use ringkv_wire::{Epoch, NodeId, Timestamp, UnitId};

use crate::control::Control;
use crate::units::Unit;
use crate::view::View;

const LOOK_EVERY: Duration = Duration::from_millis(500);
const BACKOFF_MAX: Duration = Duration::from_secs(300);
/// Hints are the cheaper way to catch up, so they get a head start.
const HINTS_FIRST_MAX: Duration = Duration::from_secs(60);

/// For each unit, the replicas that this node has yet to be compared with.
#[derive(Default)]
struct Owed {
    units: BTreeMap<UnitId, BTreeSet<NodeId>>,
    /// What those units follow from. It is set until the node has caught up.
    basis: Option<(Epoch, Vec<UnitId>)>,
}

impl Owed {
    fn basis_in(view: &View) -> (Epoch, Vec<UnitId>) {
        (view.cluster.placement_epoch, view.units().iter().map(|unit| unit.id).collect())
    }
}

impl<E: Env> Control<E> {
    pub(in crate::control) fn start_repairs(self: &Rc<Self>) {
        let this = self.clone();
        self.spawn(async move { this.repeat(async || this.repair_routinely().await).await });
        let (this, mut owed) = (self.clone(), Owed::default());
        self.spawn(async move { this.repeat(async || this.catch_up(&mut owed).await).await });
        let this = self.clone();
        self.spawn(async move { this.repeat(async || this.heal_if_damaged().await).await });
        let this = self.clone();
        self.spawn(async move { this.repeat(async || this.tell_those_behind().await).await });
    }

    /// `step` says whether it did all that it tried. If not, the pauses grow.
    async fn repeat(&self, mut step: impl AsyncFnMut() -> bool) {
        let mut pause = LOOK_EVERY;
        loop {
            self.env.sleep(pause).await;
            pause = if step().await { LOOK_EVERY } else { BACKOFF_MAX.min(2 * pause) };
        }
    }

    async fn repair_routinely(self: &Rc<Self>) -> bool {
        let is_allowed = || {
            let now = self.trusted_time().ok()?;
            self.repairs.window.is_none_or(|window| window.contains(now)).then_some(now)
        };
        let (view, Some(now)) = (self.view(), is_allowed()) else { return true };
        let has_company = |unit: &Unit| {
            let up = unit.replicas.iter().filter(|&&replica| self.is_up(view.member(replica).id));
            up.count() >= unit.replicas.len().min(2)
        };
        let due = self
            .own_units(&view)
            .filter(|&(unit, place)| self.is_due(unit.id, place, now) && has_company(unit));
        let due: Vec<_> = due.map(|(unit, _)| unit).collect();
        if due.is_empty() {
            return true;
        }
        self.repair_units(&view, &due, || is_allowed().is_some()).await;
        self.raise_cluster_floor(self.repairs.interval / 4).await;
        if is_allowed().is_some() {
            self.sweep_indexes(&due).await;
        }
        let is_recorded = |unit: &&Unit| {
            self.state.get().ledger.units.get(&unit.id).is_some_and(|it| it.compared_at >= now)
        };
        is_allowed().is_none() || due.iter().all(is_recorded)
    }

    /// Each replica waits a little longer than the one before it, so only the first leads unless
    /// it fails to. A node's first turn comes at a time that its id picks, which staggers them.
    fn is_due(&self, unit: UnitId, place: usize, now: Timestamp) -> bool {
        let (ledger, interval) = (&self.state.get().ledger, self.repairs.interval);
        let (since, wait) = match ledger.units.get(&unit) {
            Some(record) => (record.compared_at, interval),
            None => (ledger.since, interval / 512 * (256 + u32::from(self.identity.node.0 as u8))),
        };
        let wait = wait.saturating_add((interval / 2).saturating_mul(place as u32));
        // A time far ahead was taken from a wrong clock.
        u128::from(now.0.abs_diff(since.0)) >= wait.as_micros()
    }

    pub(in crate::control) async fn fall_behind(&self) {
        self.repairs.has_fallen_behind.set(true);
        self.store_whether_behind(true).await;
    }

    /// If this cannot be stored, a restart leaves it to the routine.
    async fn store_whether_behind(&self, is_behind: bool) {
        if self.state.get().ledger.is_behind != is_behind {
            let anew = &self.repairs.has_fallen_behind;
            _ = self.state.update(|state| state.ledger.is_behind = is_behind || anew.get()).await;
        }
    }

    async fn catch_up(self: &Rc<Self>, Owed { units: owed, basis }: &mut Owed) -> bool {
        let me = self.identity.node;
        // Other units may hold those rows now, and a move may have brought more that are behind.
        if basis.take_if(|basis| *basis != Owed::basis_in(&self.view())).is_some() {
            owed.clear();
            self.repairs.has_fallen_behind.set(true);
        }
        if self.repairs.has_fallen_behind.get() {
            let has_its_hints = self.gossiped.wait_until(|| self.health(me) == Health::Healthy);
            self.env.before(self.env.now() + HINTS_FIRST_MAX, has_its_hints).await;
            self.repairs.has_fallen_behind.set(false);
            let view = self.view();
            *basis = Some(Owed::basis_in(&view));
            let ids = |unit: &Unit| {
                unit.replicas.iter().map(|&at| view.member(at).id).filter(|&id| id != me).collect()
            };
            owed.extend(self.own_units(&view).map(|(unit, _)| (unit.id, ids(unit))));
        }

        let (view, start) = (self.view(), self.env.now());
        owed.retain(|&unit, others| !others.is_empty() && view.units().get(unit).is_some());
        let can_progress = |others: &BTreeSet<NodeId>| others.iter().any(|&node| self.is_up(node));
        let ready = owed.iter().filter(|(_, others)| can_progress(others));
        let ready: Vec<_> = ready.filter_map(|(&unit, _)| view.units().get(unit)).collect();
        if ready.is_empty() {
            basis.take_if(|_| owed.is_empty() && view.cluster.moving.is_empty());
            self.store_whether_behind(basis.is_some()).await;
            return true;
        }
        for (unit, replicas) in self.repair_units(&view, &ready, || true).await.0 {
            let agreed =
                BTreeSet::from_iter(replicas.iter().map(|&replica| view.member(replica).id));
            if let Some(others) = owed.get_mut(&unit).filter(|_| agreed.contains(&me)) {
                others.retain(|node| !agreed.contains(node));
            }
        }
        // A node that keeps missing writes must not spend all its time on repair.
        if self.repairs.has_fallen_behind.get() {
            self.env.sleep(BACKOFF_MAX.min(self.env.now() - start)).await;
        }
        !owed.values().any(can_progress)
    }

    async fn heal_if_damaged(&self) -> bool {
        if self.needs.borrow().is_damaged {
            self.heal().await;
        }
        !self.needs.borrow().is_damaged
    }

    /// Keeps what is owed to repair across a restart, if the disk allows.
    pub(in crate::control) async fn store_setbacks(&self) {
        if self.repairs.has_fallen_behind.get() {
            self.store_whether_behind(true).await;
        }
        let untold = self.needs.borrow().missed.clone();
        if self.state.get().ledger.untold != untold {
            _ = self.state.update(|state| state.ledger.untold = untold).await;
        }
    }

    async fn tell_those_behind(self: &Rc<Self>) -> bool {
        self.store_setbacks().await;
        // They are taken out first, since they may miss more while they are being told.
        let view = self.view();
        self.needs.borrow_mut().missed.retain(|&node| view.place_of(node).is_some());
        let is_told = |node| {
            let is_missed = self.needs.borrow().missed.contains(&node);
            is_missed && self.is_up(node) && self.needs.borrow_mut().missed.remove(&node)
        };
        let told = view.cluster.members.iter().filter(|member| is_told(member.id));
        let replies = self.ask_all(told, &ControlRequest::Missed);
        while let Ok((member, reply)) = replies.recv().await {
            if reply != ControlReply::Noted {
                self.needs.borrow_mut().missed.insert(member.id);
            }
        }
        true
    }
}
