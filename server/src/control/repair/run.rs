//! Leads a repair of whole units, and tells their replicas what came of it.

use std::rc::Rc;
use std::time::Duration;

use ringkv_env::{Env, PlantedBug};
use ringkv_wire::peer::ControlRequest;
use ringkv_wire::repair::{Finished, SafePoint};
use ringkv_wire::status::RepairTally;
use ringkv_wire::{Replicas, Timestamp, Tokens, UnitId};

use super::purge::RAISE_TIMEOUT;
use crate::control::Control;
use crate::mail::Duty;
use crate::units::Unit;
use crate::view::{MemberIndex, View};

/// Each report costs every replica a sync, so they are gathered for this long.
const REPORT_EVERY: Duration = Duration::from_secs(30);

/// A unit, and the replicas that were made to agree on it.
pub(super) type Agreement = (UnitId, Replicas);

impl<E: Env> Control<E> {
    /// The units that this node is a replica of, each with its place among those that are up.
    pub(in crate::control) fn own_units<'a>(
        &self,
        view: &'a View,
    ) -> impl Iterator<Item = (&'a Unit, usize)> {
        let me = view.place_of(self.identity.node);
        let own = view
            .units()
            .iter()
            .filter(move |unit| me.is_some_and(|me| unit.replicas.contains(&me)));
        own.map(move |unit| {
            let ahead = unit.replicas.iter().take_while(|&&replica| Some(replica) != me);
            (unit, ahead.filter(|&&replica| self.is_up(view.member(replica).id)).count())
        })
    }

    /// What `ringkv repair` asks of each node.
    pub(in crate::control) async fn repair_own_share(self: &Rc<Self>) -> RepairTally {
        let mut tally = self.heal().await;
        let view = self.view();
        let led: Vec<_> = self.own_units(&view).filter(|it| it.1 == 0).map(|it| it.0).collect();
        tally += self.repair_units(&view, &led, || true).await.1;
        self.raise_cluster_floor(Duration::ZERO).await;
        self.sweep_indexes(&led).await;
        tally
    }

    /// Stops early if the placement changes, or when `may_go_on` says so.
    pub(super) async fn repair_units(
        self: &Rc<Self>,
        first_view: &View,
        units: &[&Unit],
        may_go_on: impl Fn() -> bool,
    ) -> (Vec<Agreement>, RepairTally) {
        let slices = units.iter().map(|unit| u64::from(unit.slices)).sum();
        let progress = self.repairs.progress.borrow_mut().insert((0, slices));
        let closed = if units.is_empty() { Timestamp(0) } else { self.close_all().await };
        let (mut agreements, mut unreported) = (Vec::new(), Vec::new());
        let (mut tally, mut reported_at) = (RepairTally::default(), self.env.now());
        tally.slices_incomplete = slices;

        for &unit in units {
            let view = self.view();
            if view.cluster.placement_epoch != first_view.cluster.placement_epoch || !may_go_on() {
                break;
            }
            let compared = self.compare_unit(&view, unit, &unit.tokens).await;
            self.count(compared.tally);
            tally += compared.tally;
            let is_whole =
                unit.replicas.iter().all(|&replica| compared.is_sound(replica, &unit.tokens));
            tally.slices_incomplete -= if is_whole { u64::from(unit.slices) } else { 0 };
            let is_safe = is_whole && !compared.moved_old_state
                || self.env.has_bug(PlantedBug::PurgeWithoutEveryReplica);
            let safe_point =
                SafePoint { at: closed, tables_below: first_view.cluster.next_table_id };
            let safe_point =
                if is_safe && closed > Timestamp(0) { safe_point } else { SafePoint::default() };
            let replicas = Replicas::from_iter(compared.replicas.into_keys());
            if is_whole || replicas.len() > 1 {
                unreported.push((unit.id, safe_point, replicas.clone()));
            }
            agreements.push((unit.id, replicas));
            self.repairs.progress.borrow_mut()[progress].0 += u64::from(unit.slices);
            if self.env.now() - reported_at > REPORT_EVERY {
                self.report_finished(first_view, &std::mem::take(&mut unreported)).await;
                reported_at = self.env.now();
            }
        }
        self.report_finished(first_view, &unreported).await;
        self.repairs.progress.borrow_mut().remove(progress);
        self.count(RepairTally {
            slices_incomplete: tally.slices_incomplete,
            ..Default::default()
        });
        (agreements, tally)
    }

    /// What it fails to do is left for the next time.
    pub(super) async fn sweep_indexes(&self, units: &[&Unit]) {
        let tokens = Tokens::ALL
            .within(&Vec::from_iter(units.iter().flat_map(|unit| unit.tokens.iter().copied())));
        _ = self.shards.work(|reply| Duty::SweepIndexes(tokens.clone(), reply)).await;
    }

    pub(super) fn count(&self, more: RepairTally) {
        let mut tally = self.repairs.tally.get();
        tally += more;
        self.repairs.tally.set(tally);
    }

    /// A replica that does not hear of it only purges later, and repairs sooner.
    async fn report_finished(
        self: &Rc<Self>,
        view: &View,
        units: &[(UnitId, SafePoint, Replicas)],
    ) {
        let tell = |member: MemberIndex| {
            let own = units.iter().filter(|(.., replicas)| replicas.contains(&member));
            let units: Vec<_> = own.map(|&(unit, safe_point, _)| (unit, safe_point)).collect();
            let members = (!units.is_empty()).then(|| view.member(member));
            let finished = Finished { placement_epoch: view.cluster.placement_epoch, units };
            self.ask_all_within(
                RAISE_TIMEOUT,
                members.into_iter(),
                &ControlRequest::Finished(finished),
            )
        };
        for replies in Vec::from_iter((0..view.cluster.members.len() as MemberIndex).map(tell)) {
            _ = replies.recv().await;
        }
    }
}
