//! Turns the frozen memtable into a run.
//!
//! Small rows are copied into tables. A large row stays in its log segment, which becomes a value
//! file, unless that segment is mostly waste. Then the row is moved and the segment is recycled.

use std::hint::black_box;
use std::rc::Rc;

use crate::cache::HashedKey;
use crate::codec::Span;
use crate::memtable::{Memtable, Source};
use crate::shard::Shard;
use crate::table::{Entry, RunWriter};
use crate::values::{Pointer, ValueWriter};
use crate::version::Run;
use crate::{Error, Host};

const ROWS_PER_STEP: usize = 16;

impl Source {
    fn is_worth_keeping(&self) -> bool {
        !self.segment.has_failed.get() && 2 * self.large_bytes >= self.segment.file.bytes.get()
    }
}

impl<E: Host> Shard<E> {
    pub(crate) fn memtable_bytes(&self) -> usize {
        let frozen = self.frozen.borrow().as_ref().map_or(0, |frozen| frozen.rows.memory_bytes);
        self.active.borrow().memory_bytes + frozen
    }

    pub(super) async fn keep_flushing(&self) {
        let mut ticket = 0;
        let flush = async |_| {
            let frozen =
                self.frozen.borrow().as_ref().map(|frozen| (frozen.rows.clone(), frozen.ticket));
            if let Some((rows, answers)) = frozen {
                self.flush(&rows).await?;
                ticket = answers;
                // Its memory is not free yet, so no other memtable may take its place.
                let empty = Rc::new(Memtable::new(&self.options));
                self.frozen.borrow_mut().as_mut().expect("only this task clears it").rows = empty;
                Rc::into_inner(rows).expect("readers only borrow it").drop_slowly(&self.env).await;
                self.frozen.take();
                self.notify();
            }
            self.demand(&self.chores.manifest).await?;
            Ok(ticket)
        };
        self.serve(&self.chores.flush, |_| self.frozen.borrow().is_some(), flush).await;
    }

    async fn flush(&self, memtable: &Memtable) -> Result<(), Error> {
        let (kept, spent): (Vec<_>, Vec<_>) =
            memtable.segments.iter().partition(|source| source.is_worth_keeping());
        self.require_space(memtable.small_bytes + spent.iter().map(|s| s.large_bytes).sum::<u64>())
            .await?;

        let is_retired = self.is_retired.borrow().clone();
        let (mut tables, mut values) = (RunWriter::new(self), ValueWriter::new(self));
        let mut sorted = memtable.sorted(&self.env).await;
        let mut step = Vec::with_capacity(ROWS_PER_STEP);
        // Caching its rows is half the cost of a flush, and a bulk load has no use for it.
        let (mut small_rows, is_read) = (0, self.gets.have_come_since_last_asked());
        loop {
            step.extend(sorted.by_ref().take(ROWS_PER_STEP));
            if step.is_empty() {
                break;
            }
            // Rows lie all over the heap. Touching several at once overlaps their cache misses.
            black_box(step.iter().fold(0, |sum, slot| sum ^ slot.row.view().timestamp().0));
            for slot in step.drain(..) {
                let row = slot.row.view();
                let key = HashedKey { key: row.key(), hash: slot.hash };
                if is_retired(key.key) {
                    self.cache.remove_row(key);
                    continue;
                }
                self.cache.merge_row(key, &slot.row, || {
                    is_read && self.tables_are_below(key.key, row.hides_below())
                });
                if !memtable.is_large(row) {
                    small_rows += 1;
                    tables.add(Entry::Row(row)).await?;
                    continue;
                }
                let source = &memtable.segments[slot.place.segment as usize];
                let span = Span::new(slot.place.offset.into(), row.bytes().len());
                let mut pointer = Pointer::to(row, source.segment.file.name.id, span);
                if !source.is_worth_keeping() {
                    pointer = values.add(row, pointer).await?;
                }
                tables.add(Entry::Pointer(key.key, pointer)).await?;
                self.pace().await?;
            }
            self.pace().await?;
        }

        let mut files = values.finish().await?;
        files.extend(kept.iter().map(|source| source.segment.file.clone()));
        let run = Run::of_new_tables(tables.finish().await?);
        self.edit(|version| {
            let added: u64 = files.iter().map(|file| file.bytes.get()).sum();
            version.usage.suspect_bytes += added + version.displaced_bytes(small_rows);
            version.runs.extend(run);
            version.add_values(files);
            let is_flushed =
                |segment| memtable.segments.iter().any(|s| Rc::as_ptr(&s.segment) == segment);
            version.log.retain(|segment| !is_flushed(Rc::as_ptr(segment)));
        });
        Ok(())
    }
}
