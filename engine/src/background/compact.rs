//! Merges runs, one output table at a time.
//!
//! Each step adds a table to the output run and trims the inputs by as much, so temporary space is
//! a few tables however large the runs are. Between steps a smaller merge may cut in, so a long one
//! never lets flushed runs pile up. After a restart, a half-done merge is just a few more runs.

use std::cell::RefCell;
use std::cmp::Reverse;
use std::rc::Rc;

use ringkv_wire::KeyRef;

use super::pressure::RUNS_SOFT_MAX;
use crate::merge::Merge;
use crate::shard::Shard;
use crate::table::{Entry, RunWriter, Start, Table};
use crate::version::{Run, Version};
use crate::{Compaction, Error, Host, Options};

/// Runs are of one level if their sizes have the same logarithm to this base.
const LEVEL_FACTOR: u64 = 6;
const FAN_IN_MAX: usize = 12;
/// The id of the run that a damaged table is moved to, which no other run can have.
const SALVAGE_RUN: u64 = u64::MAX / 2;

struct Job {
    inputs: Vec<u64>,
    output: Option<u64>,
    /// The last key written, or empty.
    after: Vec<u8>,
    /// The request for a full compaction that it answers, or zero.
    ticket: u64,
    /// Whether it kept a row below the purge floor, for another merge to drop.
    has_left_dead_rows: bool,
}

impl Job {
    fn new(inputs: Vec<u64>, ticket: u64) -> Self {
        Self { inputs, output: None, after: Vec::new(), ticket, has_left_dead_rows: false }
    }

    fn bytes_left(&self, version: &Version) -> u64 {
        version.runs.iter().filter(|run| self.inputs.contains(&run.id)).map(Run::bytes).sum()
    }

    fn uses(&self, run: &Run) -> bool {
        self.inputs.contains(&run.id) || self.output == Some(run.id)
    }
}

/// Picks the runs to merge next out of those that no job uses.
fn plan(version: &Version, jobs: &[Job], options: &Options) -> Option<Vec<u64>> {
    let free = version.runs.iter().filter(|run| !jobs.iter().any(|job| job.uses(run)));
    let mut runs: Vec<_> = free.map(|run| (run.bytes(), run.id)).collect();
    runs.sort_unstable();
    // How many runs of a level are merged, and how many times the rest must fit in the largest.
    let (count, dominance) = match options.compaction {
        Compaction::Tiered => (LEVEL_FACTOR as usize, 1),
        Compaction::Leveled => (2, 4),
    };
    if runs.len() < count {
        return None;
    }
    let unit = (options.memtable_bytes as u64 / 32).max(1);
    let level = |&(bytes, _): &(u64, u64)| (bytes / unit).max(1).ilog(LEVEL_FACTOR);
    let crowded = runs.chunk_by(|a, b| level(a) == level(b)).find(|runs| runs.len() >= count);

    // Versions that the largest run also holds take space until they meet it.
    let (largest, rest) = runs.split_last()?;
    let is_bloated =
        jobs.is_empty() && rest.iter().map(|run| run.0).sum::<u64>() * dominance >= largest.0;
    let chosen = match crowded {
        _ if is_bloated && runs.len() <= FAN_IN_MAX => &runs,
        Some(crowded) => crowded,
        None if is_bloated => &runs[runs.len() - FAN_IN_MAX..],
        None if runs.len() >= RUNS_SOFT_MAX => &runs[..count],
        None => return None,
    };
    Some(chosen.iter().take(FAN_IN_MAX).map(|run| run.1).collect())
}

/// Drops from `run` what lies at or before `key`. Earlier keys of its token may stay.
fn trim(run: &mut Run, key: KeyRef<'_>) {
    let tables = Rc::make_mut(&mut run.tables);
    tables.retain(|table| !table.is_before(key) && table.last_key() != key);
    if let Some(first) = tables.first_mut() {
        let tokens = &mut Rc::make_mut(first).tokens;
        tokens.first = tokens.first.max(key.token());
    }
}

impl<E: Host> Shard<E> {
    pub(super) async fn keep_compacting(&self) {
        let jobs = RefCell::new(Vec::<Job>::new());
        let next = || plan(&self.version.borrow(), &jobs.borrow(), &self.options);
        let is_salvaging = || jobs.borrow().iter().any(|job| job.inputs.contains(&SALVAGE_RUN));
        let chore = &self.chores.compaction;
        let step = async |ticket| {
            if self.releasing.takes_turn() {
                return self.release_step().await.map(|()| 0);
            }
            if ticket > chore.answered() && jobs.borrow().iter().all(|job| job.ticket == 0) {
                let all = self.version.borrow().runs.iter().map(|run| run.id).collect();
                jobs.replace(vec![Job::new(all, ticket)]);
            } else if let Some(table) = self.table_to_salvage().filter(|_| !is_salvaging()) {
                self.set_apart(&table);
                jobs.borrow_mut().push(Job::new(vec![SALVAGE_RUN], 0));
            } else if let Some(inputs) = next() {
                jobs.borrow_mut().push(Job::new(inputs, 0));
            }
            // The job nearest its end goes first, which lowers the count of runs soonest.
            jobs.borrow_mut().sort_by_cached_key(|job| Reverse(job.bytes_left(&self.version())));
            let Some(mut job) = jobs.borrow_mut().pop() else { return Ok(0) };
            let mut is_done = self.compact_step(&mut job).await;
            let ticket = job.ticket;
            if matches!(is_done, Ok(true)) && ticket != 0 && job.has_left_dead_rows {
                (job, is_done) = (Job::new(Vec::from_iter(job.output), ticket), Ok(false));
            }
            if !matches!(is_done, Ok(true)) {
                jobs.borrow_mut().push(job);
            }
            let is_done = is_done?;
            // Only then is the space of the inputs free.
            self.demand(&self.chores.manifest).await?;
            Ok(if is_done { ticket } else { 0 })
        };
        let is_due = |is_asked| {
            is_asked
                || !jobs.borrow().is_empty()
                || next().is_some()
                || self.releasing.is_due()
                || self.table_to_salvage().is_some()
        };
        self.serve(chore, is_due, step).await;
    }

    /// Makes a table a run of its own, so that it can be rewritten alone.
    fn set_apart(&self, table: &Rc<Table>) {
        self.edit(|version| {
            for run in &mut version.runs {
                Rc::make_mut(&mut run.tables).retain(|other| !Rc::ptr_eq(other, table));
            }
            version.runs.push(Run { id: SALVAGE_RUN, tables: vec![table.clone()].into() });
        });
    }

    /// Says whether the job is done.
    async fn compact_step(&self, job: &mut Job) -> Result<bool, Error> {
        let inputs = job.inputs.clone();
        let is_input = |run: &Run| inputs.contains(&run.id);
        let mut writer = RunWriter::new(self);
        let free_bytes = self.require_space(2 * self.options.chunk_bytes as u64).await?;
        writer.table_bytes = writer.table_bytes.min(free_bytes / 2);

        let start = Start { after: job.after.clone(), ..Start::default() };
        let mut merge = Merge::open(self, is_input, start).await?;
        let (mut is_done, mut freed_bytes) = (false, 0);
        while writer.finished.is_empty() {
            if !merge.advance().await? {
                is_done = true;
                break;
            }
            let entry = merge.entry();
            if self.is_below_floor(&entry) {
                // Trimming may leave a hidden version behind in the inputs, and drop this one.
                if merge.hides_others() {
                    job.has_left_dead_rows = true;
                } else if Box::pin(self.purge(entry.key(), is_input)).await? {
                    if let Entry::Pointer(_, pointer) = entry {
                        freed_bytes += u64::from(pointer.span.length);
                    }
                    continue;
                }
            }
            writer.add(entry).await?;
        }
        let table = writer.finish().await?.pop();

        self.edit(|version| {
            version.usage.suspect_bytes += freed_bytes;
            match table.as_ref().filter(|_| !is_done) {
                Some(table) => {
                    let inputs = version.runs.iter_mut().filter(|run| is_input(run));
                    inputs.for_each(|run| trim(run, table.last_key()));
                }
                None => version.runs.retain(|run| !is_input(run)),
            }
            match version.runs.iter_mut().find(|run| Some(run.id) == job.output) {
                Some(output) => Rc::make_mut(&mut output.tables).extend(table.clone()),
                None => {
                    job.output = table.as_ref().map(|table| table.file.name.id);
                    version.runs.extend(Run::of_new_tables(Vec::from_iter(table.clone())));
                }
            }
        });
        if let Some(table) = table {
            job.after = table.last_key.to_vec();
        }
        Ok(is_done)
    }
}
