//! Keeping indexes true to their rows: stale entries are deleted, and missing ones made again.

use std::ops::ControlFlow;
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;
use ringkv_env::Env;
use ringkv_wire::message::Failure;
use ringkv_wire::peer::ReplicaOperation;
use ringkv_wire::{KeyRef, Level, Row, Tokens};

use super::gather::Questions;
use super::store::Delivery;
use super::{ROWS_AT_ONCE, Source};
use crate::index::{entries_of, is_entry_of, target_of};
use crate::mail::EngineResult;
use crate::shard::Shard;
use crate::shard::outcome::Outcome;
use crate::shard::throttle::Throttle;

const QUORUM: Source = Source::Level(Some(Level::Quorum));
const TIMEOUT: Duration = Duration::from_secs(2);
/// One pass over the shard's rows ends at so many keys, or so many rows stepped over in a row.
const KEYS_MAX: usize = 4096;
const SKIPS_MAX: usize = 2048;
const ROWS_PER_LOOK_AT_CLOCK: usize = 64;

impl<E: Env> Shard<E> {
    /// Goes through this shard's entries and indexed rows in `tokens`.
    pub(in crate::shard) async fn sweep_indexes(
        self: &Rc<Self>,
        tokens: &[Tokens],
    ) -> EngineResult {
        let ranges = self.tokens().within(tokens);
        let (mut ranges, mut last, mut throttle) = (&ranges[..], Vec::new(), Throttle::new(self));
        while let Some(&Tokens { first, .. }) = ranges.first() {
            let (after, mut keys, mut skips, mut visits) =
                (std::mem::take(&mut last), Vec::new(), 0, 0);
            let scan = self.engine.scan(first, KeyRef::parse_prefix(&after).ok(), async |row| {
                ranges = &ranges[ranges.partition_point(|range| range.last < row.key.token())..];
                let is_within = ranges.first().is_some_and(|range| range.contains(row.key.token()));
                if is_within
                    && (row.has_terms || row.key.table().is_index() && row.dead_since.is_none())
                {
                    keys.push(row.key.bytes().to_vec());
                }
                (skips, visits) = (if is_within { 0 } else { skips + 1 }, visits + 1);
                if visits % ROWS_PER_LOOK_AT_CLOCK == 0 {
                    throttle.rest().await;
                }
                if keys.len() < KEYS_MAX && skips < SKIPS_MAX {
                    return ControlFlow::Continue(());
                }
                last = row.key.bytes().to_vec();
                ControlFlow::Break(())
            });
            scan.await?;
            for keys in keys.chunks(ROWS_AT_ONCE / 4) {
                // With no quorum at hand, the rest would fail as slowly.
                if join_all(keys.iter().map(|key| self.sweep_key(key)))
                    .await
                    .iter()
                    .all(Result::is_err)
                {
                    return Ok(());
                }
                throttle.rest().await;
            }
            if last.is_empty() {
                break;
            }
        }
        Ok(())
    }

    async fn sweep_key(self: &Rc<Self>, key: &[u8]) -> Result<(), Failure> {
        let key = KeyRef::parse_prefix(key)?;
        let plan = self.plan_of(key, QUORUM)?;
        let Some(row) = self.if_live(&plan, self.read_here(key).await?)? else { return Ok(()) };
        if key.table().is_index() {
            return self.retire_if_stale(&row).await;
        }
        for entry in entries_of(row.view()) {
            let held = self.read_at_quorum(entry.view().key()).await?;
            if held.is_none_or(|held| held.view().timestamp() < entry.view().timestamp()) {
                self.store_entry(&entry).await?;
            }
        }
        Ok(())
    }

    /// A write stores its entries first, so one without a row may be about to get it. An entry goes
    /// only when no row of its timestamp can ever count: the row is newer, or the floor has passed.
    pub(super) async fn retire_if_stale(self: &Rc<Self>, entry: &Row) -> Result<(), Failure> {
        let (entry, key) = (entry.view(), target_of(entry.view())?);
        let (stamp, key) = (entry.timestamp(), KeyRef::parse_prefix(&key)?);
        let is_final = stamp < self.open_from(key.table()) && {
            let (plan, question) =
                (self.plan_of(key, QUORUM)?, Questions::same(ReplicaOperation::Floor));
            let answers = self
                .gather(
                    &plan,
                    key.bytes(),
                    question,
                    &plan.needed.just_one(),
                    self.env.now() + TIMEOUT,
                )
                .await?;
            matches!(&answers[..], [(_, Outcome::Digest(floor))] if stamp < floor.timestamp)
        };
        let held = self.read_at_quorum(key).await?;
        let is_newer = held.as_ref().is_some_and(|row| row.view().timestamp() > stamp);
        let live = self.if_live(&self.plan_of(key, QUORUM)?, held)?;
        let is_match = live.is_some_and(|row| is_entry_of(entry.key(), row.view()));
        if !is_match && (is_newer || is_final) {
            self.store_entry(&Row::tombstone(entry.key(), stamp)).await?;
        }
        Ok(())
    }

    async fn read_at_quorum(self: &Rc<Self>, key: KeyRef<'_>) -> Result<Option<Row>, Failure> {
        let plan = self.plan_of(key, QUORUM)?;
        self.read(&plan, key, &plan.needed, self.env.now() + TIMEOUT).await
    }

    async fn store_entry(self: &Rc<Self>, entry: &Row) -> Result<(), Failure> {
        let plan = self.plan_of(entry.view().key(), QUORUM)?;
        self.store(&plan, entry, Delivery::Index, self.env.now() + TIMEOUT).await.map(drop)
    }
}
