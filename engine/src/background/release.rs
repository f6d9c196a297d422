//! Deletes the rows of slices that the shard has given up, and rewrites only the tables that
//! overlap them:
//!
//! 1. Flush, and let the work that began before those rows were retired end.
//! 2. Have the compaction task rewrite each such table in its place, between its other steps.
//! 3. Tell the collector of the large rows that have gone.
//!
//! Steps 2 and 3 keep to a rate, since nobody waits for them. A row leaves the cache as it is met.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use ringkv_wire::Tokens;

use crate::files::FileName;
use crate::merge::Merge;
use crate::shard::Shard;
use crate::table::{RunWriter, Start, Table};
use crate::version::Run;
use crate::{Error, Host};

/// When this share of the shard's range goes, its large rows' space is freed at once.
const COLLECT_PERCENT_MIN: u64 = 5;
const RATE_STEP_BYTES: u64 = 64 << 10;
/// Merges wait while a table is rewritten, so that must never crawl.
const RATE_MIN: u64 = 4 << 20;

#[derive(Default)]
pub(crate) struct Releasing {
    /// Asked for, and not yet seen by the compaction task.
    tokens: RefCell<Vec<Tokens>>,
    files: RefCell<BTreeSet<FileName>>,
    had_last_turn: Cell<bool>,
    bytes_per_second: Cell<Option<u64>>,
    unpaid_bytes: Cell<u64>,
    /// Set from a large release until the collector has freed its space.
    pub(super) wants_collection: Cell<bool>,
    /// Set while a release waits for the collector, which then gives up its round.
    pub(super) is_waiting: Cell<bool>,
}

impl Releasing {
    pub(super) fn is_due(&self) -> bool {
        !(self.tokens.borrow().is_empty() && self.files.borrow().is_empty())
    }

    /// It takes turns with merges, so that neither starves.
    pub(super) fn takes_turn(&self) -> bool {
        self.had_last_turn.set(self.is_due() && !self.had_last_turn.get());
        self.had_last_turn.get()
    }
}

impl<E: Host> Shard<E> {
    pub(crate) async fn release(
        &self,
        tokens: &[Tokens],
        bytes_per_second: Option<u64>,
    ) -> Result<(), Error> {
        let tokens = self.home.tokens().within(tokens);
        if tokens.is_empty() || self.is_empty() {
            return Ok(());
        }
        self.releasing.bytes_per_second.set(bytes_per_second);
        // Reads in progress must not put such a row back in the cache.
        self.freezes.set(self.freezes.get() + 1);
        self.settle_log().await?;
        self.demand(&self.chores.flush).await?;
        self.releasing.is_waiting.set(true);
        self.wait_until(|| !self.purging.is_held_off.get()).await?;
        self.releasing.is_waiting.set(false);

        self.releasing.tokens.replace(tokens.clone());
        self.notify();
        let failure = || self.chores.compaction.failure().filter(|_| self.releasing.is_due());
        self.wait_until(|| !self.releasing.is_due() || failure().is_some()).await?;
        failure().map_or(Ok(()), Err)?;

        let slices: u64 = tokens.iter().map(|range| range.slices()).sum();
        let percent = 100 * slices / self.home.tokens().slices();
        self.edit(|version| {
            version.usage.suspect_bytes += version.value_bytes / 100 * (percent + 1)
        });
        if percent >= COLLECT_PERCENT_MIN {
            self.releasing.wants_collection.set(true);
        }
        self.demand(&self.chores.manifest).await
    }

    /// For work that follows from a release. It is not slowed on a disk that is nearly full.
    pub(super) async fn keep_to_rate(&self, bytes: usize) -> Result<(), Error> {
        let unpaid = self.releasing.unpaid_bytes.get() + bytes as u64;
        match self.releasing.bytes_per_second.get() {
            Some(rate) if unpaid >= RATE_STEP_BYTES && !self.is_space_low() => {
                self.releasing.unpaid_bytes.set(0);
                self.rest(
                    Duration::from_secs_f64(unpaid as f64 / rate.max(RATE_MIN) as f64),
                    || false,
                )
                .await
            }
            _ => {
                self.releasing.unpaid_bytes.set(unpaid % RATE_STEP_BYTES);
                Ok(())
            }
        }
    }

    /// Rewrites one table. Only the compaction task calls it, so no merge is half-way through a step.
    pub(super) async fn release_step(&self) -> Result<(), Error> {
        let Releasing { tokens, files, .. } = &self.releasing;
        let tokens = tokens.take();
        let overlaps = |table: &&Rc<Table>| {
            let next = tokens.get(tokens.partition_point(|range| range.last < table.tokens.first));
            next.is_some_and(|range| range.first <= table.tokens.last)
        };
        files
            .borrow_mut()
            .extend(self.version().tables().filter(overlaps).map(|table| table.file.name));
        // A merge that took one in has left the retired rows out.
        let Some(table) =
            self.version().tables().find(|it| files.borrow().contains(&it.file.name)).cloned()
        else {
            files.take();
            return Ok(());
        };
        let rewritten = self.rewrite(&table).await?;
        let is_listed_again =
            self.version().tables().filter(|it| it.file.name == table.file.name).count() > 1;
        self.edit(|version| {
            for run in &mut version.runs {
                if let Some(at) = run.tables.iter().position(|other| Rc::ptr_eq(other, &table)) {
                    Rc::make_mut(&mut run.tables).splice(at..=at, rewritten.iter().cloned());
                }
            }
        });
        if !is_listed_again {
            files.borrow_mut().remove(&table.file.name);
        }
        drop(table);
        self.demand(&self.chores.manifest).await
    }

    async fn rewrite(&self, table: &Rc<Table>) -> Result<Vec<Rc<Table>>, Error> {
        self.require_space(table.file.bytes.get()).await?;
        let run = Run::of_new_tables(vec![table.clone()]);
        let mut merge = Merge::over(self, run.iter(), Start::default()).await?;
        let mut writer = RunWriter::new(self);
        while merge.advance().await? {
            writer.add(merge.entry()).await?;
            self.keep_to_rate(merge.entry().encoded_bytes()).await?;
        }
        writer.finish().await
    }
}
