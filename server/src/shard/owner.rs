//! This shard as the one replica that applies an update to a sibling, counter or set row.
//!
//! No dot may be issued twice. So a state is synced here before anyone else sees it, updates in
//! progress build on each other, and the shard takes new actors whenever it may have lost a state.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;

use ringkv_env::{Env, PlantedBug};
use ringkv_wire::limits::STATE_BYTES_MAX;
use ringkv_wire::message::Failure;
use ringkv_wire::peer::Apply;
use ringkv_wire::state::{Actor, State};
use ringkv_wire::{Epoch, Row, RowRef, frame};

use super::Shard;
use super::outcome::Outcome;
use crate::error::{declined, invalid, unavailable, unknown};

#[derive(Default)]
pub(super) struct Owner {
    /// Drawn when it is next needed.
    incarnation: Cell<Option<u64>>,
    serials: Cell<u64>,
    pending: RefCell<BTreeMap<Box<[u8]>, Pending>>,
}

/// How many updates of a row are in progress, and the last state that one of them has made.
type Pending = (usize, Option<Row>);

impl Owner {
    pub(super) fn retire_actors(&self) {
        self.incarnation.set(None);
    }

    /// A row without one of this incarnation's may have been purged, so it gets a new one.
    fn actor_for(&self, state: &State, random: impl FnOnce() -> u64) -> Actor {
        let incarnation = self.incarnation.get().unwrap_or_else(random);
        self.incarnation.set(Some(incarnation));
        let fresh = || Actor { incarnation, serial: self.serials.replace(self.serials.get() + 1) };
        state.actor_of(incarnation).unwrap_or_else(fresh)
    }
}

impl<E: Env> Shard<E> {
    /// It must not be dropped half-way.
    pub(super) async fn apply_here(
        &self,
        placement_epoch: Epoch,
        packed: &[u8],
    ) -> Result<Outcome, Failure> {
        let (apply, row) = frame::unpack::<Apply>(packed)?;
        if !apply.kind.is_state() {
            return Err(invalid("only siblings, counters and sets take updates"));
        }
        let row = RowRef::parse(row)?;
        row.key().verify_token()?;
        let (key, pending) = (row.key().bytes(), &self.owner.pending);
        pending.borrow_mut().entry(key.into()).or_default().0 += 1;
        let result = self.apply_and_sync(placement_epoch, apply, row).await;
        let mut pending = pending.borrow_mut();
        match pending.get_mut(key) {
            Some((count @ 2.., _)) => *count -= 1,
            _ => _ = pending.remove(key),
        }
        result.map(Outcome::Row)
    }

    async fn apply_and_sync(
        &self,
        placement_epoch: Epoch,
        Apply { kind, update, read }: Apply,
        row: RowRef<'_>,
    ) -> Result<Row, Failure> {
        let (key, pending) = (row.key(), &self.owner.pending);
        let stored = self.read_here(key).await?;
        // A move that began meanwhile may have taken its copy of this row already.
        self.may_serve(placement_epoch, key)?;
        // What the coordinator read so long ago may have been deleted and purged since.
        self.require_open(row).map_err(|_| unavailable("the update was under way for too long"))?;
        let unsynced = pending.borrow()[key.bytes()]
            .1
            .clone()
            .filter(|_| !self.env.has_bug(PlantedBug::IgnorePendingUpdates));
        let held = [stored, unsynced, Row::parse(read.into()).ok()]
            .into_iter()
            .flatten()
            .reduce(Row::merge);

        let mut state = held.as_ref().and_then(State::of).unwrap_or(State::new(kind));
        state.apply(&update, row, self.owner.actor_for(&state, || self.env.random()));
        let later = held.as_ref().map(|held| held.view().timestamp().next());
        let next = state.to_row(key, row.timestamp().max(later.unwrap_or_default()));
        let (bytes, before) =
            (next.view().value().len(), held.map_or(0, |it| it.view().value().len()));
        if bytes > STATE_BYTES_MAX.max(before) {
            return Err(invalid(format!(
                "the row would hold {bytes} bytes, and the limit for siblings and sets is {STATE_BYTES_MAX} (2 MiB); spread it over sort keys, or merge any siblings by writing with a context"
            )));
        }

        let commit = self.engine.write(&[next.view()]).map_err(|error| declined(&error))?;
        pending.borrow_mut().get_mut(key.bytes()).expect("this update is counted").1 =
            Some(next.clone());
        commit.await.map(|()| next).map_err(|error| {
            self.owner.retire_actors();
            unknown(error.to_string())
        })
    }
}
