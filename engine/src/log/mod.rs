//! The commit log.
//!
//! `queue` gathers accepted writes into batches, `writer` stores each batch as a `frame` and then
//! applies it to the memtable, `spare` keeps the next segment ready, and `replay` reads it all back.
//! A segment is listed in the manifest before it is written, and belongs to one memtable.

pub(crate) mod frame;
mod queue;
mod replay;
mod spare;
mod writer;

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use ringkv_env::Signal;
use ringkv_wire::{RowRef, Timestamp};

pub use self::queue::Commit;
use self::queue::Queue;
use self::spare::Spares;
use crate::files::StoredFile;
use crate::memtable::Place;
use crate::shard::Shard;
use crate::version::Version;
use crate::{Error, Host};

const ROWS_PER_STEP: usize = 256;

pub(crate) struct Segment {
    pub file: Rc<StoredFile>,
    /// Once nothing more will be written: how much of it is synced frames.
    pub end: Cell<Option<u64>>,
    /// Set after a failed write or sync. Tables must not point into such a segment.
    pub has_failed: Cell<bool>,
}

impl Segment {
    pub(crate) fn new(file: Rc<StoredFile>, end: Option<u64>) -> Rc<Self> {
        Rc::new(Self { file, end: end.into(), has_failed: false.into() })
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Open,
    Draining,
    Drained,
}

pub(crate) struct Log<E: Host> {
    pub salt: u64,
    /// The highest timestamp in any frame that was sent to the disk.
    pub highest: Cell<Timestamp>,
    pub syncs: Cell<u64>,
    pub failures: Cell<u64>,
    pub written_bytes: Cell<u64>,
    pub is_disk_full: Cell<bool>,
    /// For every change that the writer may be waiting for.
    pub wake: Signal,
    /// Whether the periodic mode has committed rows that it has yet to sync.
    owes_sync: Cell<bool>,
    state: Cell<State>,
    queue: RefCell<Queue>,
    spares: RefCell<Spares<E>>,
}

impl<E: Host> Log<E> {
    pub(crate) fn new(salt: u64, highest: Timestamp) -> Self {
        Self {
            salt,
            highest: highest.into(),
            syncs: 0.into(),
            failures: 0.into(),
            written_bytes: 0.into(),
            is_disk_full: false.into(),
            wake: Signal::default(),
            owes_sync: false.into(),
            state: State::Open.into(),
            queue: RefCell::default(),
            spares: Spares::new().into(),
        }
    }

    /// Whether every accepted write has been resolved.
    pub(crate) fn is_idle(&self) -> bool {
        self.queue.borrow().unresolved_bytes == 0
    }
}

impl<E: Host> Shard<E> {
    /// Declines new writes and waits for the accepted ones.
    pub(crate) async fn drain_log(&self) {
        if self.log.state.get() == State::Open {
            self.log.state.set(State::Draining);
        }
        self.notify();
        self.changed.wait_until(|| self.log.state.get() == State::Drained).await;
    }

    /// Waits until each write accepted so far is either durable or gone for good.
    pub(crate) async fn settle_log(&self) -> Result<(), Error> {
        let newest = self.log.queue.borrow().newest.clone();
        if let Some(commit) = newest {
            let _ = commit.await;
        }
        let syncs = self.log.syncs.get();
        self.wait_until(|| !self.log.owes_sync.get() || self.log.syncs.get() > syncs).await?;
        // What a failed write left in a segment could be replayed, and a failed sync loses rows.
        let may_replay = |version: &Rc<Version>| version.log.iter().any(|s| s.has_failed.get());
        if may_replay(&self.version()) || self.pinned.borrow().versions.iter().any(may_replay) {
            self.demand(&self.chores.flush).await?;
        }
        Ok(())
    }

    /// Makes the rows of a frame readable. `place` is where the frame starts.
    async fn apply(&self, rows: impl Iterator<Item = (usize, RowRef<'_>)>, place: Place) {
        let mut rows = rows.peekable();
        while rows.peek().is_some() {
            self.apply_some(rows.by_ref().take(ROWS_PER_STEP), place);
            if rows.peek().is_some() {
                self.env.pace().await;
            }
        }
        if self.is_order_behind() {
            self.ordering.wake.notify();
        }
    }

    fn apply_some<'a>(&self, rows: impl Iterator<Item = (usize, RowRef<'a>)>, place: Place) {
        let mut memtable = self.active.borrow_mut();
        let mut highest = self.highest_readable.get();
        for (offset, row) in rows {
            highest = highest.max(Some(row.timestamp()));
            let place = Place { offset: place.offset + offset as u32, ..place };
            memtable.insert(self.cache.hashed(row.key()), row, place);
        }
        self.highest_readable.set(highest);
    }
}
