//! Rows kept for nodes that did not get them.
//!
//! Each node has a queue for each kind of hint. `writer` moves its rows from memory into `file`s,
//! and `replay` sends those on. Whatever cannot be kept is noted as missed, and left to repair.

mod file;
mod replay;
mod writer;

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use ringkv_env::{Budget, Class, Disk, Env, File, Permit, Signal, Tasks};
use ringkv_wire::message::Failure;
use ringkv_wire::{NodeId, Row};

use self::file::{HintFile, Kind};
use super::Shard;
use super::outcome::{Caller, Handoff, Inbox, Outcome};
use crate::Config;
use crate::error::{overloaded, unavailable};
use crate::mail::{HINTS_DIR, Needs};

/// What a hint in memory costs beside its row.
const HINT_BYTES: usize = 128;
const CROWDED_BYTES_MAX: usize = 1 << 20;

pub(super) struct Hints {
    dir: PathBuf,
    window: Duration,
    quota_bytes: u64,
    memory: Budget,
    /// With this much in memory, hints no longer wait for company.
    crowded_bytes: usize,
    queues: RefCell<BTreeMap<(NodeId, Kind), Rc<Queue>>>,
    /// New queues, whose tasks have yet to be started.
    unserved: RefCell<Vec<Rc<Queue>>>,
    added: Signal,
    missed: RefCell<BTreeSet<NodeId>>,
    stored_bytes: Cell<u64>,
    pub(super) delivered: Cell<u64>,
}

struct Queue {
    target: NodeId,
    kind: Kind,
    waiting: RefCell<VecDeque<Hint>>,
    /// Oldest first.
    files: RefCell<VecDeque<Rc<HintFile>>>,
    /// Held while rows are on their way from `waiting` into a file.
    writing: Budget,
    /// Set from when the window has passed until the target is back.
    has_lapsed: Cell<bool>,
    changed: Signal,
}

struct Hint {
    row: Row,
    /// Told when it is synced.
    caller: Option<Caller>,
    room: Rc<Permit>,
}

/// A stand-in's hints on their way to its disk.
pub(super) struct Holding {
    inbox: Rc<Inbox>,
    count: usize,
}

impl Hints {
    pub(super) fn new(config: &Config) -> Self {
        let (queues, unserved, added, missed, stored_bytes, delivered) = Default::default();
        Self {
            dir: config.dir.join(HINTS_DIR),
            window: config.hint_window,
            quota_bytes: config.hint_quota_bytes / u64::from(config.shards),
            memory: Budget::new(config.queue_bytes_max / 2),
            crowded_bytes: CROWDED_BYTES_MAX.min(config.queue_bytes_max / 16),
            queues,
            unserved,
            added,
            missed,
            stored_bytes,
            delivered,
        }
    }

    /// Takes on files of an earlier run. Any shard can replay any of them.
    pub(super) async fn take_over(&self, disk: &impl Disk, names: Vec<String>) {
        for file in names.iter().filter_map(|name| HintFile::named(&self.dir, name)) {
            // If it cannot be read now, replay will see to it.
            let size = async { disk.open(&file.path).await?.size().await };
            self.count_in(&file, size.await.unwrap_or_default());
            self.queue(file.target, file.kind).files.borrow_mut().push_back(file.into());
        }
    }

    /// Keeps a row for all its `replicas` until each has it, however long that takes.
    pub(super) fn hold(
        &self,
        replicas: impl Iterator<Item = NodeId>,
        row: &Row,
    ) -> Result<Holding, Failure> {
        if self.is_over_quota() {
            return Err(unavailable("a stand-in's hints have filled its --hint-quota"));
        }
        let room =
            self.room_for(row).ok_or_else(|| overloaded("hints are waiting for the disk"))?;
        let (inbox, room, mut count) = (Rc::<Inbox>::default(), Rc::new(room), 0);
        for replica in replicas {
            let hint = Hint { row: row.clone(), caller: Some(inbox.caller()), room: room.clone() };
            self.queue(replica, Kind::Sloppy).push(hint);
            count += 1;
        }
        Ok(Holding { inbox, count })
    }

    pub(super) fn needs(&self) -> Needs {
        let queues = self.queues.borrow();
        let busy = || queues.values().filter(|queue| !queue.is_empty());
        Needs {
            owed: busy().map(|queue| queue.target).collect(),
            missed: self.missed.take(),
            holds_sloppy_hints: busy().any(|queue| queue.kind == Kind::Sloppy),
            ..Needs::default()
        }
    }

    pub(super) fn bytes(&self) -> u64 {
        self.stored_bytes.get() + self.memory.used() as u64
    }

    fn is_over_quota(&self) -> bool {
        self.bytes() >= self.quota_bytes
    }

    fn is_crowded(&self) -> bool {
        self.memory.used() >= self.crowded_bytes
    }

    fn room_for(&self, row: &Row) -> Option<Permit> {
        self.memory.try_take(HINT_BYTES + row.view().bytes().len())
    }

    pub(super) fn miss(&self, node: NodeId) {
        self.missed.borrow_mut().insert(node);
    }

    fn count_in(&self, file: &HintFile, bytes: u64) {
        file.bytes.update(|sum| sum + bytes);
        self.stored_bytes.update(|sum| sum + bytes);
    }

    fn queue(&self, target: NodeId, kind: Kind) -> Rc<Queue> {
        let create = || {
            let (waiting, files, has_lapsed, changed) = Default::default();
            let writing = Budget::new(1);
            let queue =
                Rc::new(Queue { target, kind, waiting, files, writing, has_lapsed, changed });
            self.unserved.borrow_mut().push(queue.clone());
            self.added.notify();
            queue
        };
        self.queues.borrow_mut().entry((target, kind)).or_insert_with(create).clone()
    }
}

impl Handoff for Hints {
    /// It never waits, and never fails the write.
    fn keep(&self, node: NodeId, row: &Row) {
        let queue = self.queue(node, Kind::Ordinary);
        let is_wanted = !(self.window.is_zero() || queue.has_lapsed.get() || self.is_over_quota());
        match is_wanted.then(|| self.room_for(row)).flatten() {
            Some(room) => queue.push(Hint { row: row.clone(), caller: None, room: room.into() }),
            None => self.miss(node),
        }
    }
}

impl Queue {
    fn push(&self, hint: Hint) {
        self.waiting.borrow_mut().push_back(hint);
        self.changed.notify();
    }

    fn is_empty(&self) -> bool {
        self.waiting.borrow().is_empty()
            && self.files.borrow().is_empty()
            && self.writing.used() == 0
    }
}

impl Holding {
    pub(super) async fn outcome(self) -> Outcome {
        for _ in 0..self.count {
            if let failed @ Outcome::Failed(_) = self.inbox.next().await {
                return failed;
            }
        }
        Outcome::Stored
    }
}

impl<E: Env> Shard<E> {
    /// When `group` is stopped, the hints in memory are still written out.
    pub(super) async fn serve_hints(self: Rc<Self>, group: Tasks) {
        let Hints { unserved, added, .. } = &*self.hints;
        loop {
            group.unless_stopped(added.wait_until(|| !unserved.borrow().is_empty())).await;
            for queue in unserved.take() {
                let writing = self.clone().write_hints(queue.clone(), group.clone());
                // Writes fill its queue, and sloppy ones wait for it, so it must keep up with them.
                group.spawn(&self.env, Class::Foreground, writing);
                group.spawn_stoppable(
                    &self.env,
                    Class::Background,
                    self.clone().replay_hints(queue),
                );
            }
            if group.is_stopping() {
                return;
            }
        }
    }
}
