//! The durable side of [`crate::floors`]: closing, and recording and gathering safe points.

use std::rc::Rc;
use std::time::Duration;

use ringkv_env::{Env, PlantedBug};
use ringkv_wire::message::Failure;
use ringkv_wire::peer::{ControlReply, ControlRequest};
use ringkv_wire::repair::{Finished, SafePoint};
use ringkv_wire::{Epoch, Timestamp};

use crate::control::Control;
use crate::error::{changed, unavailable};
use crate::floors::Floors;
use crate::mail::Duty;

/// It takes a sync, and perhaps a flush.
pub(super) const RAISE_TIMEOUT: Duration = Duration::from_secs(10);

impl<E: Env> Control<E> {
    /// The time at which every member has closed, or zero if one has not.
    pub(super) async fn close_all(self: &Rc<Self>) -> Timestamp {
        let (view, is_lax) = (self.view(), self.env.has_bug(PlantedBug::PurgeWithoutEveryReplica));
        let members = view.cluster.members.iter().filter(|member| !is_lax || self.is_up(member.id));
        let mut closed = match self.trusted_time() {
            Ok(now)
                if view.cluster.moves().next().is_none()
                    && members.clone().all(|member| self.is_up(member.id)) =>
            {
                now
            }
            _ => return Timestamp(0),
        };
        let replies = self.ask_all_within(RAISE_TIMEOUT, members, &ControlRequest::Close(closed));
        while let Ok((_, reply)) = replies.recv().await {
            closed = match reply {
                ControlReply::Closed(theirs) => closed.min(theirs),
                _ => return Timestamp(0),
            };
        }
        closed
    }

    pub(in crate::control) async fn close(&self, time: Timestamp) -> Result<Timestamp, Failure> {
        // Closing at a time far ahead could never be undone.
        let peers = self.view().cluster.members.len() - 1;
        if self.clocks.borrow().witnesses() < peers.min(2) {
            return Err(unavailable("this node has yet to compare clocks with its peers"));
        }
        let time = time.min(self.trusted_time()?);
        self.state
            .update(|state| state.ledger.floors.closed = state.ledger.floors.closed.max(time))
            .await?;
        self.raise_floors().await?;
        let holds_sloppy_hints = self.pulse().await?;
        Ok(if holds_sloppy_hints { Timestamp(0) } else { time })
    }

    pub(in crate::control) async fn record(&self, finished: Finished) -> Result<(), Failure> {
        let compared_at = Timestamp(self.env.wall_micros());
        let stored = self.state.update(|state| {
            let is_current = state.cluster.placement_epoch == finished.placement_epoch;
            for &(unit, safe_point) in finished.units.iter().filter(|_| is_current) {
                let record = state.ledger.units.entry(unit).or_default();
                (record.safe_point, record.compared_at) =
                    (record.safe_point.join(safe_point), compared_at);
            }
        });
        Ok(stored.await?)
    }

    /// `None` if it holds nothing.
    pub(in crate::control) fn lowest_safe_point(
        &self,
        placement_epoch: Epoch,
    ) -> Result<Option<SafePoint>, Failure> {
        let (view, state) = (self.view(), self.state.get());
        let is_still = state.cluster.moves().next().is_none() && state.release.is_none();
        if !is_still
            || [&view.cluster, &state.cluster]
                .iter()
                .any(|it| it.placement_epoch != placement_epoch)
        {
            return Err(changed());
        }
        let records = self
            .own_units(&view)
            .map(|(unit, _)| state.ledger.units.get(&unit.id).copied().unwrap_or_default());
        Ok(records.map(|record| record.safe_point).reduce(SafePoint::meet))
    }

    /// Each rise makes the comparisons in progress start again, so one below `step` is left for later.
    pub(super) async fn raise_cluster_floor(self: &Rc<Self>, step: Duration) {
        let (view, is_lax) = (self.view(), self.env.has_bug(PlantedBug::PurgeWithoutEveryReplica));
        let members = view.cluster.members.iter().filter(|member| !is_lax || self.is_up(member.id));
        let replies =
            self.ask_all(members.clone(), &ControlRequest::SafePoint(view.cluster.placement_epoch));
        let mut points = Vec::new();
        while let Ok((_, reply)) = replies.recv().await {
            let ControlReply::SafePoint(point) = reply else { return };
            points.extend(point);
        }
        let known = self.state.get().ledger.floors.safe_point;
        if let Some(lowest) =
            points.into_iter().reduce(SafePoint::meet).filter(|it| it.at > known.at.later_by(step))
        {
            let told = self.ask_all_within(RAISE_TIMEOUT, members, &ControlRequest::Floor(lowest));
            while told.recv().await.is_ok() {}
        }
    }

    pub(in crate::control) async fn adopt_floor(
        &self,
        safe_point: SafePoint,
    ) -> Result<(), Failure> {
        let raised = |old: Floors| Floors {
            closed: old.closed.max(safe_point.at),
            safe_point: old.safe_point.join(safe_point),
        };
        let known = self.state.get().ledger.floors;
        if raised(known) == known {
            return Ok(());
        }
        self.state.update(|state| state.ledger.floors = raised(state.ledger.floors)).await?;
        self.raise_floors().await
    }

    async fn raise_floors(&self) -> Result<(), Failure> {
        let _raising = self.repairs.raising.take(1).await;
        let floors = self.state.get().ledger.floors;
        self.shards.work(|reply| Duty::RaiseFloors(floors, reply)).await?;
        Ok(())
    }
}
