//! An index lookup: scan the term's buckets for candidates, and check each against its row.

use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;
use ringkv_env::{Class, Env};
use ringkv_wire::limits::PAGE_BYTES;
use ringkv_wire::message::Failure;
use ringkv_wire::peer::{Page, Scan};
use ringkv_wire::{Cut, KeyRef, Kind, Row, TableId};

use super::scan::{Filling, ROUNDS_MAX};
use super::{REQUEST_BYTES, ROWS_AT_ONCE, Source};
use crate::error::invalid;
use crate::index::{BUCKETS, TermHash, bucket_of, target_of};
use crate::shard::Shard;

/// Until it is known how large the rows are, few are read at a time.
const FIRST_ROWS_AT_ONCE: usize = 4;

impl<E: Env> Shard<E> {
    pub(super) async fn lookup(
        self: &Rc<Self>,
        table: TableId,
        wanted: (&[u8], &[u8]),
        mut cursor: Option<Cut>,
        mut filling: Filling,
        source: Source,
        deadline: Duration,
    ) -> Result<Page, Failure> {
        let span_of = |bucket| TermHash::of(wanted.0, wanted.1).span(table, bucket);
        let bucket_at =
            |cursor: &Option<Cut>| cursor.as_ref().and_then(Cut::key).map_or(0, bucket_of);
        if cursor
            .as_ref()
            .is_some_and(|cut| cut.key().is_none_or(|key| !span_of(bucket_of(key)).contains(key)))
        {
            return Err(invalid("the cursor is of another lookup"));
        }
        let (mut buckets_at_once, mut rows_at_once) = (1, FIRST_ROWS_AT_ONCE);
        for _ in 0..ROUNDS_MAX {
            let (first, rows_max) = (bucket_at(&cursor), filling.rows_to_ask(true));
            let read = async |bucket: u8| {
                let Some(span) =
                    span_of(bucket).rest(cursor.clone().filter(|_| bucket == first), false)
                else {
                    return Ok(Page::default());
                };
                self.read_page(
                    &Scan { table: table.index(), span, reverse: false, rows_max },
                    source,
                    deadline,
                )
                .await
            };
            let pages = join_all((first..BUCKETS).take(buckets_at_once).map(read)).await;
            let mut entries = Vec::new();
            for (bucket, page) in (first..).zip(pages) {
                let Page { rows, reached } = page?;
                entries.extend(rows.into_iter().filter(|entry| entry.view().kind() == Kind::Value));
                let is_cut_short = reached.is_some();
                cursor = reached
                    .or_else(|| (bucket + 1 < BUCKETS).then(|| span_of(bucket + 1).after)?);
                if is_cut_short {
                    break;
                }
            }

            let mut unchecked = &entries[..];
            while let Some(next) = unchecked.first() {
                if filling.room() == 0 {
                    return Ok(filling.finish(Some(Cut::before_key(next.view().key()))));
                }
                let count = rows_at_once.min(filling.room()).min(unchecked.len());
                let checks = unchecked[..count]
                    .iter()
                    .map(|entry| self.candidate(entry, wanted, source, deadline));
                let mut largest = 1;
                for row in join_all(checks).await {
                    if filling.room() > 0 {
                        let row = row?;
                        largest =
                            largest.max(row.as_ref().map_or(0, |row| row.view().bytes().len()));
                        filling.push(row);
                        unchecked = &unchecked[1..];
                    }
                }
                rows_at_once = (PAGE_BYTES / largest).clamp(1, 4 * ROWS_AT_ONCE);
            }
            if cursor.is_none() || filling.room() == 0 {
                break;
            }
            // The buckets are about equally full.
            buckets_at_once =
                (buckets_at_once * filling.room() / (entries.len() + 1)).clamp(1, BUCKETS.into());
        }
        Ok(filling.finish(cursor))
    }

    /// The entry's row, if it matches. An entry that looks stale is seen to in the background.
    async fn candidate(
        self: &Rc<Self>,
        entry: &Row,
        wanted: (&[u8], &[u8]),
        source: Source,
        deadline: Duration,
    ) -> Result<Option<Row>, Failure> {
        let key = target_of(entry.view())?;
        let key = KeyRef::parse_prefix(&key)?;
        let plan = self.plan_of(key, source)?;
        let held = self.read(&plan, key, &plan.needed, deadline).await?;
        let (stamp, newest) =
            (entry.view().timestamp(), held.as_ref().map(|row| row.view().timestamp()));
        let found =
            self.if_live(&plan, held)?.filter(|row| row.view().terms().any(|term| term == wanted));
        if found.is_none()
            && (newest > Some(stamp) || stamp < self.open_from(key.table()))
            && let Ok(permit) = self.reserve(4 * REQUEST_BYTES)
        {
            let (this, entry) = (self.clone(), entry.view().to_row());
            self.aside.spawn_stoppable(&self.env, Class::Foreground, async move {
                _ = this.retire_if_stale(&entry).await;
                drop(permit);
            });
        }
        Ok(found)
    }
}
