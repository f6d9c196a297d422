//! The durable side of [`crate::floors`]: closing, and recording safe points.

use std::rc::Rc;
use std::time::Duration;

use ringkv_env::{Env, PlantedBug};
use ringkv_wire::Timestamp;
use ringkv_wire::message::Failure;
use ringkv_wire::peer::{ControlReply, ControlRequest};
use ringkv_wire::repair::Finished;

use crate::control::Control;
use crate::error::{changed, unavailable};
use crate::mail::Duty;

/// It takes a sync, and perhaps a flush.
pub(super) const RAISE_TIMEOUT: Duration = Duration::from_secs(10);

impl<E: Env> Control<E> {
    /// The time at which every member has closed, or zero if one has not.
    pub(super) async fn close_all(self: &Rc<Self>) -> Timestamp {
        let (view, is_lax) = (self.view(), self.env.has_bug(PlantedBug::PurgeWithoutEveryReplica));
        let members = view.cluster.members.iter().filter(|member| !is_lax || self.is_up(member.id));
        let mut closed = match self.trusted_time() {
            Ok(now) if members.clone().all(|member| self.is_up(member.id)) => now,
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
        self.state.update(|state| state.ledger.closed = state.ledger.closed.max(time)).await?;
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
        stored.await?;
        self.raise_floors().await
    }

    async fn raise_floors(&self) -> Result<(), Failure> {
        let _raising = self.repairs.raising.take(1).await;
        let view = self.view();
        if view.cluster.placement_epoch != self.state.get().cluster.placement_epoch {
            return Err(changed());
        }
        let floors = self.state.get().ledger.floors(view);
        self.shards.work(|reply| Duty::RaiseFloors(floors.clone(), reply)).await?;
        Ok(())
    }
}
