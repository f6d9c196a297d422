//! Direct I/O on files. Offsets and lengths are multiples of [`crate::BLOCK_BYTES`].

use std::io;
use std::path::Path;

use crate::AlignedBuf;

/// What a finished write promises after a power cut.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Durability {
    /// Nothing: any subset of its blocks may be lost until [`File::sync`] returns.
    Unsynced,
    /// Its own blocks, and the length needed to read them, are on the device (`RWF_DSYNC`).
    Synced,
}

/// The size of a file system, and what of it this process may still use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Space {
    pub total_bytes: u64,
    pub free_bytes: u64,
}

/// A change to a directory survives a power cut only once [`Disk::sync_dir`] has returned. An
/// error from any change means "unknown": it may have happened all the same.
pub trait Disk: Clone + 'static {
    type File: File;

    /// Creates an empty file, and fails if the name is taken.
    async fn create(&self, path: &Path) -> io::Result<Self::File>;

    /// Opens an existing file for reading and writing.
    async fn open(&self, path: &Path) -> io::Result<Self::File>;

    /// Atomically replaces `to`. Both names are files in one directory.
    async fn rename(&self, from: &Path, to: &Path) -> io::Result<()>;

    /// Gives a file a second name.
    async fn link(&self, from: &Path, to: &Path) -> io::Result<()>;

    /// Removes a name. Open handles keep working.
    async fn remove(&self, path: &Path) -> io::Result<()>;

    /// Creates one directory, unless it exists.
    async fn create_dir(&self, path: &Path) -> io::Result<()>;

    /// Removes an empty directory.
    async fn remove_dir(&self, path: &Path) -> io::Result<()>;

    async fn sync_dir(&self, path: &Path) -> io::Result<()>;

    /// The names in a directory, sorted. It may block the core, so keep it to start-up.
    async fn list(&self, path: &Path) -> io::Result<Vec<String>>;

    async fn space(&self, path: &Path) -> io::Result<Space>;
}

/// An open file. An operation starts when first polled, and dropping it does not stop it.
pub trait File: 'static {
    /// The buffer is shorter than `length` only at the end of the file.
    async fn read_at(&self, offset: u64, length: usize) -> io::Result<AlignedBuf>;

    /// Writes the whole buffer and hands it back. A short write is an error, after which the
    /// range holds any mix of old and new blocks.
    async fn write_at(
        &self,
        offset: u64,
        buffer: AlignedBuf,
        durability: Durability,
    ) -> (AlignedBuf, io::Result<()>);

    /// Makes all finished writes durable. After a failure they may be lost for good, even if a
    /// later sync succeeds.
    async fn sync(&self) -> io::Result<()>;

    /// Reserves space and extends the file to `length`. New blocks read as zeros.
    async fn allocate(&self, length: u64) -> io::Result<()>;

    async fn size(&self) -> io::Result<u64>;
}
