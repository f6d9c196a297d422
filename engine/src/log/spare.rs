//! Keeps the next segment ready, and declines writes when there is no room for one.
//!
//! A synced write is cheapest over blocks that were written before. So a segment is a recycled file
//! where possible, and otherwise is zeroed first. Not so under large rows: their segments are kept,
//! so zeroing would double what is written, and their large batches hide the cost of new blocks.

use std::rc::Rc;

use ringkv_env::{AlignedBuf, BLOCK_BYTES, Durability, File};

use super::{Log, Segment};
use crate::error::During;
use crate::files::{FileInfo, FileKind, StoredFile};
use crate::shard::Shard;
use crate::{Error, Host};

/// Segments start this small and grow with use, so that a quiet shard takes little space.
const FIRST_SEGMENT_BYTES: u64 = 1 << 20;

pub(super) struct Spare<E: Host> {
    pub segment: Rc<Segment>,
    pub handle: Rc<E::File>,
    pub capacity: u64,
}

pub(super) struct Spares<E: Host> {
    next: Option<Spare<E>>,
    /// Whether a durable manifest lists `next`.
    is_listed: bool,
    /// Files waiting to be recycled.
    pool: Vec<FileInfo>,
    /// Said of the last segment.
    pub holds_large_rows: bool,
}

impl<E: Host> Spares<E> {
    pub(super) fn new() -> Self {
        Self { next: None, is_listed: false, pool: Vec::new(), holds_large_rows: false }
    }
}

impl<E: Host> Log<E> {
    pub(crate) fn pool_bytes(&self) -> u64 {
        self.spares.borrow().pool.iter().map(|file| file.bytes).sum()
    }

    pub(crate) fn lacks_spare(&self) -> bool {
        !self.spares.borrow().is_listed
    }
}

impl<E: Host> Shard<E> {
    pub(super) async fn take_spare(&self) -> Result<Spare<E>, Error> {
        while self.log.lacks_spare() {
            self.demand(&self.chores.spare).await?;
        }
        let mut spares = self.log.spares.borrow_mut();
        spares.is_listed = false;
        self.notify();
        Ok(spares.next.take().expect("it is listed"))
    }

    /// The work of the `spare` chore.
    pub(crate) async fn prepare_spare(&self) -> Result<(), Error> {
        let room = self.check_space().await?;
        if self.log.is_disk_full.get() {
            return Err(self.disk_full());
        }
        if self.log.spares.borrow().next.is_none() {
            let spare = self.make_segment(room).await?;
            self.edit(|version| version.log.push(spare.segment.clone()));
            self.log.spares.borrow_mut().next = Some(spare);
        }
        if self.log.lacks_spare() {
            self.demand(&self.chores.manifest).await?;
            self.log.spares.borrow_mut().is_listed = true;
        }
        Ok(())
    }

    fn segment_bytes(&self) -> u64 {
        self.options.segment_bytes.next_multiple_of(BLOCK_BYTES) as u64
    }

    async fn make_segment(&self, room: u64) -> Result<Spare<E>, Error> {
        let file = self.files.reserve(FileKind::Log);
        let pooled = self.log.spares.borrow_mut().pool.pop();
        let handle = match pooled {
            Some(old) => {
                // Whether or not the rename works, nothing may be left under the old name.
                let _old = StoredFile::new(old.name, 0, &self.files.trash);
                let (from, to) = (self.files.path(old.name), self.files.path(file.name));
                self.env.rename(&from, &to).await.during("rename", &from)?;
                file.bytes.set(old.bytes);
                self.env.open(&to).await.during("open", &to)?
            }
            None => {
                let wanted = self.log.written_bytes.get().max(FIRST_SEGMENT_BYTES);
                let bytes = wanted.min(self.segment_bytes()).min(room / 2).max(1);
                file.bytes.set(bytes.next_multiple_of(BLOCK_BYTES as u64));
                self.create_segment(&file).await?
            }
        };
        file.recyclable.set(true);
        let capacity = file.bytes.get().min(self.segment_bytes());
        Ok(Spare { segment: Segment::new(file, None), handle: handle.into(), capacity })
    }

    async fn create_segment(&self, file: &StoredFile) -> Result<E::File, Error> {
        let (name, bytes) = (file.name, file.bytes.get());
        let handle = self.files.create(name).await?;
        self.files.check("allocate", name, handle.allocate(bytes).await)?;
        if !self.log.spares.borrow().holds_large_rows {
            let step = self.options.chunk_bytes.next_multiple_of(BLOCK_BYTES);
            let mut zeros = AlignedBuf::default();
            for offset in (0..bytes).step_by(step) {
                self.pace().await?;
                zeros.resize(step.min((bytes - offset) as usize));
                zeros =
                    self.files.write((name, &handle), offset, zeros, Durability::Unsynced).await?;
            }
        }
        self.files.check("sync", name, handle.sync().await)?;
        Ok(handle)
    }

    /// Keeps a discarded file for a later segment, if it suits and one is wanted.
    pub(crate) fn recycle(&self, file: FileInfo) -> bool {
        let is_wanted = file.recyclable
            && file.bytes >= self.segment_bytes()
            && self.log.pool_bytes() < self.options.log_bytes_max()
            && !self.is_space_low()
            && !self.is_settling.get()
            && !self.tasks.is_stopping();
        if is_wanted {
            self.log.spares.borrow_mut().pool.push(file);
            self.notify();
        }
        is_wanted
    }

    pub(crate) fn drain_pool(&self) {
        for file in std::mem::take(&mut self.log.spares.borrow_mut().pool) {
            drop(StoredFile::new(file.name, file.bytes, &self.files.trash));
        }
    }

    /// Lets go of all that was kept for writes to come. The segments that remain all have ends.
    pub(crate) fn release_spares(&self) {
        self.drain_pool();
        self.log.spares.replace(Spares::new());
        self.edit(|version| version.log.retain(|segment| segment.end.get().is_some()));
    }
}
