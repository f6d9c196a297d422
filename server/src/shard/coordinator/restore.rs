//! Storing a row from a backup, as it was.
//!
//! It may be older than the purge floor, below which replicas assume that all have had a row and
//! repair carries nothing. So it goes to all of them, and ahead of its index entries, which would
//! otherwise be taken for stale.

use std::rc::Rc;
use std::time::Duration;

use ringkv_env::Env;
use ringkv_wire::message::{Answer, Failure};
use ringkv_wire::state::State;
use ringkv_wire::{Level, Row};

use super::Source;
use super::store::Delivery;
use crate::error::{invalid, unknown};
use crate::index::entries_of;
use crate::shard::Shard;

const ALL: Source = Source::Level(Some(Level::All));

impl<E: Env> Shard<E> {
    pub(super) async fn restore(
        self: &Rc<Self>,
        row: &Row,
        deadline: Duration,
    ) -> Result<Answer, Failure> {
        let (plan, kind) = (self.plan_of(row.view().key(), ALL)?, row.view().kind());
        if kind != plan.conflicts.kind() || kind.is_state() && State::of(row).is_none() {
            return Err(invalid(format!("this is not a row of a {} table", plan.conflicts)));
        }
        // A delete that only some replicas have purged must not be undone on those alone.
        let mut merged = row.clone();
        if (kind.is_state() || self.check(&plan, row.view(), deadline).await?.is_some())
            && let Some(held) = self.read(&plan, row.view().key(), &plan.needed, deadline).await?
        {
            merged = merged.merge(held.clone());
            if merged == held && held != *row {
                return Ok(Answer::Superseded);
            }
        }
        self.store(&plan, &merged, Delivery::Index, deadline).await?;
        for entry in entries_of(row.view()) {
            let stored = async {
                self.store(
                    &self.plan_of(entry.view().key(), ALL)?,
                    &entry,
                    Delivery::Index,
                    deadline,
                )
                .await
            };
            stored.await.map_err(|failure| {
                unknown(format!("the row was stored, but not its index entries: {failure}"))
            })?;
        }
        Ok(Answer::Done)
    }
}
