//! Frees the space of large rows that have been replaced.
//!
//! 1. Sweep the tables and add up the winning pointers into each value file.
//! 2. Choose the emptiest files, until the garbage left is within its aim.
//! 3. Sweep again, copy the winners out of those files, and write their new pointers as a run.
//! 4. Add the run and drop the files in one edit.
//!
//! Writes need no care meanwhile: a moved row is the same version, so it loses to whatever the old
//! copy would have lost to. Nothing is counted from one round to the next, so nothing can drift.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;
use ringkv_wire::{KeyRef, Row};

use crate::damage::Damage;
use crate::files::StoredFile;
use crate::merge::Sweep;
use crate::shard::Shard;
use crate::table::{Entry, RunWriter, Start};
use crate::values::{Pointer, ValueWriter, value_damage};
use crate::version::{Run, Usage, Version};
use crate::{Error, Host};

/// Garbage, in percent of what is kept: what a round leaves, and what starts one when writes have
/// stopped, when there is time to spare, and at once.
const AIM_PERCENT: u64 = 27;
const QUIET_PERCENT: u64 = 32;
const DUE_PERCENT: u64 = 42;
const URGENT_PERCENT: u64 = 80;
/// What a round leaves when it was asked for, or when the disk is nearly full.
const THOROUGH_PERCENT: u64 = 5;

/// Under heavy writes, resting between rounds lets garbage gather, which makes each round cheaper.
const REST_FACTOR: u32 = 3;
const REST_MAX: Duration = Duration::from_secs(10);
const READS_IN_FLIGHT_MAX: usize = 32;

/// A large row that is yet to be read.
pub(super) struct Wanted {
    key: Box<[u8]>,
    pointer: Pointer,
    file: Rc<StoredFile>,
}

impl Wanted {
    fn key(&self) -> KeyRef<'_> {
        KeyRef::parse_prefix(&self.key).expect("it was copied from a key")
    }
}

/// Copies of the live rows of some value files, which no version lists yet.
#[derive(Default)]
struct Moved {
    run: Option<Run>,
    files: Vec<Rc<StoredFile>>,
    /// The rows that could not be read, as losses.
    unreadable: Vec<Damage>,
}

impl Moved {
    fn replace(self, victims: &[u64], version: &mut Version) {
        version.runs.extend(self.run);
        version.add_values(self.files);
        drop_files(version, victims);
    }
}

fn drop_files(version: &mut Version, ids: &[u64]) {
    ids.iter().for_each(|id| drop(Rc::make_mut(&mut version.values).remove(id)));
}

/// Large rows to be read together.
#[derive(Default)]
pub(super) struct Fetch {
    rows: Vec<Wanted>,
    bytes: usize,
}

impl Fetch {
    /// Says whether it is now time to read them.
    pub(super) fn add<E: Host>(
        &mut self,
        sweep: &Sweep<'_, E>,
        key: KeyRef<'_>,
        pointer: Pointer,
    ) -> bool {
        let file = sweep.merge.file_of(&pointer).clone();
        self.rows.push(Wanted { key: key.bytes().into(), pointer, file });
        self.bytes += pointer.row_bytes as usize;
        self.rows.len() >= READS_IN_FLIGHT_MAX
            || self.bytes >= sweep.merge.shard.options.read_bytes / 4
    }

    /// Gives each row, unless it is damaged.
    pub(super) async fn read<E: Host>(
        &mut self,
        shard: &Shard<E>,
    ) -> Result<Vec<(Wanted, Option<Row>)>, Error> {
        let read = async |wanted: Wanted| {
            let row = shard.salvage_value(&wanted.file, wanted.key(), &wanted.pointer).await?;
            shard.pace().await?;
            Ok((wanted, row))
        };
        join_all(std::mem::take(self).rows.into_iter().map(read)).await.into_iter().collect()
    }
}

impl<E: Host> Shard<E> {
    /// Whether garbage may be past `percent` of what is kept, and a round could do something.
    fn may_have_garbage(&self, percent: u64) -> bool {
        let version = self.version.borrow();
        let Usage { garbage_bytes, suspect_bytes, .. } = version.usage;
        let kept = version.kept_bytes();
        let garbage = garbage_bytes.saturating_add(suspect_bytes).min(version.value_bytes);
        garbage > (kept / 100).saturating_mul(percent) && suspect_bytes > kept / 50
    }

    /// Whether it is collecting only for the sake of a release.
    fn is_at_leisure(&self) -> bool {
        self.releasing.wants_collection.get()
            && !self.chores.collection.is_asked()
            && !self.may_have_garbage(URGENT_PERCENT)
            && self.values_to_salvage().is_empty()
    }

    pub(super) async fn keep_collecting(&self) {
        let chore = &self.chores.collection;
        let must_salvage = || !self.values_to_salvage().is_empty();
        let round = async |ticket| {
            if must_salvage() {
                return self.salvage_values().await.map(|()| chore.answered());
            }
            let began = self.env.now();
            let is_thorough = ticket > chore.answered()
                || self.is_space_low()
                || self.releasing.wants_collection.get();
            while self.collect(if is_thorough { THOROUGH_PERCENT } else { AIM_PERCENT }).await? {
                if !is_thorough && self.may_have_garbage(AIM_PERCENT) {
                    break;
                }
            }
            self.releasing.wants_collection.update(|is_wanted| is_wanted && !is_thorough);
            if ticket == chore.answered() {
                let time = ((self.env.now() - began) * REST_FACTOR).min(REST_MAX);
                let is_urgent =
                    || chore.is_asked() || self.may_have_garbage(URGENT_PERCENT) || must_salvage();
                self.rest(time, is_urgent).await?;
            }
            Ok(ticket)
        };
        let is_due = |is_asked| {
            let percent = if self.is_settling.get() { QUIET_PERCENT } else { DUE_PERCENT };
            is_asked
                || self.may_have_garbage(percent)
                || must_salvage()
                || self.releasing.wants_collection.get()
        };
        self.serve(chore, is_due, round).await;
    }

    /// Gives up damaged files. What cannot be read from them is then lost, as a table's rows are.
    async fn salvage_values(&self) -> Result<(), Error> {
        self.require_space(0).await?;
        let victims = self.values_to_salvage();
        let Some(mut moved) = self.relocate(&victims).await? else { return Ok(()) };
        self.edit(|version| {
            moved.unreadable.drain(..).for_each(|loss| loss.add_to(&mut version.damage));
            moved.replace(&victims, version);
        });
        self.demand(&self.chores.manifest).await
    }

    /// One round. Says whether it stopped short of its aim only to bound its temporary space.
    async fn collect(&self, aim_percent: u64) -> Result<bool, Error> {
        let (files, suspect_bytes) = {
            let version = self.version.borrow();
            (version.values.clone(), version.usage.suspect_bytes)
        };
        if files.is_empty() {
            return Ok(false);
        }
        let mut live: BTreeMap<u64, u64> = files.keys().map(|&id| (id, 0)).collect();
        let mut sweep = Sweep::open(self, Start::default()).await?;
        while sweep.advance().await? {
            if let Entry::Pointer(_, pointer) = sweep.merge.entry() {
                live.entry(pointer.file)
                    .and_modify(|bytes| *bytes += u64::from(pointer.span.length));
            }
        }
        drop(sweep);

        let size = |id: &u64| files[id].bytes.get();
        let waste = |id: &u64| size(id).saturating_sub(live[id]);
        let live_bytes: u64 = live.values().sum();
        let mut garbage_bytes: u64 = live.keys().map(waste).sum();
        let aim = (live_bytes + self.version.borrow().table_bytes) / 100 * aim_percent;
        let free_bytes = self.require_space(0).await?;
        let mut room =
            (live_bytes / 4).max(4 * self.options.segment_bytes as u64).min(free_bytes / 2);

        let mut emptiest: Vec<u64> = live.keys().copied().collect();
        emptiest.sort_by_cached_key(|id| live[id] * 1024 / size(id).max(1));
        let (mut dead, mut victims) = (Vec::new(), Vec::new());
        let mut was_cut_short = false;
        for id in emptiest {
            // Packing pads a file too, so moving rows for less than a block gains nothing.
            let is_worth_moving =
                garbage_bytes > aim && waste(&id) > ringkv_env::BLOCK_BYTES as u64;
            if live[&id] == 0 {
                dead.push(id);
            } else if !is_worth_moving {
                continue;
            } else if live[&id] > room {
                was_cut_short = true;
                break;
            } else {
                room -= live[&id];
                victims.push(id);
            }
            garbage_bytes -= waste(&id);
        }
        drop(files);

        if !dead.is_empty() {
            self.edit(|version| drop_files(version, &dead));
        }
        victims.sort_unstable();
        let Some(moved) = self.relocate(&victims).await? else { return Ok(true) };
        // The pointer to a damaged row must stay, so that reading it keeps failing.
        victims.retain(|&id| moved.unreadable.iter().all(|loss| loss.file.id != id));
        self.edit(|version| {
            moved.replace(&victims, version);
            let suspect_bytes = version.usage.suspect_bytes - suspect_bytes;
            version.usage = Usage { live_bytes, garbage_bytes, suspect_bytes };
        });
        self.demand(&self.chores.manifest).await?;
        Ok(was_cut_short && !(dead.is_empty() && victims.is_empty()))
    }

    /// Copies the live rows out of the sorted `victims`. List the result without waiting first.
    /// `None` if it gave way to a release.
    async fn relocate(&self, victims: &[u64]) -> Result<Option<Moved>, Error> {
        if victims.is_empty() {
            return Ok(Some(Moved::default()));
        }
        self.purging.is_held_off.set(true);
        let moved = self.copy_live_rows(victims).await;
        self.purging.is_held_off.set(false);
        self.notify();
        moved
    }

    async fn copy_live_rows(&self, victims: &[u64]) -> Result<Option<Moved>, Error> {
        let (mut tables, mut values) = (RunWriter::new(self), ValueWriter::new(self));
        let mut sweep = Sweep::open(self, Start::default()).await?;
        let (mut fetch, mut unreadable) = (Fetch::default(), Vec::new());
        let mut has_more = true;
        while has_more {
            if self.releasing.is_waiting.get() {
                return Ok(None);
            }
            has_more = sweep.advance().await?;
            if has_more {
                let Entry::Pointer(key, pointer) = sweep.merge.entry() else { continue };
                let is_wanted = victims.binary_search(&pointer.file).is_ok();
                if !is_wanted || !fetch.add(&sweep, key, pointer) {
                    continue;
                }
            }
            for (wanted, row) in fetch.read(self).await? {
                match row.as_ref().map(Row::view) {
                    Some(row) => {
                        let moved = values.add(row, wanted.pointer).await?;
                        tables.add(Entry::Pointer(row.key(), moved)).await?;
                    }
                    None => unreadable.push(Damage {
                        lost_up_to: Some(wanted.pointer.timestamp),
                        ..value_damage(&wanted.file, wanted.key(), &wanted.pointer)
                    }),
                }
                self.pace().await?;
                if self.is_at_leisure() {
                    self.keep_to_rate(wanted.pointer.span.length as usize).await?;
                }
            }
        }
        let run = Run::of_new_tables(tables.finish().await?);
        Ok(Some(Moved { run, files: values.finish().await?, unreadable }))
    }
}
