//! O_DIRECT files and directory changes, all through the ring so that none blocks the core.

#![allow(unsafe_code, reason = "each operation lends a path or a buffer to the kernel")]

use std::cell::Cell;
use std::ffi::CString;
use std::io;
use std::os::fd::RawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::rc::Rc;

use io_uring::opcode;
use io_uring::squeue::{Entry, Flags};
use io_uring::types::{Fd, FsyncFlags};
use ringkv_env::{AlignedBuf, Disk, Durability, File, Space};

use crate::Runtime;
use crate::ring::{Addressee, Kind, Ring};

const HERE: Fd = Fd(libc::AT_FDCWD);
const FILE_MODE: u32 = 0o600;
const DIRECTORY_MODE: u32 = 0o700;

pub struct DirectFile(Rc<Descriptor>);

/// Operations in flight hold a reference, so the number is never reused under them.
struct Descriptor {
    fd: RawFd,
    ring: Rc<Ring>,
    /// How long the file is known to be after a power cut.
    synced_length: Cell<u64>,
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // The last close of a removed file frees its extents, which is too slow for this thread.
        let close = opcode::Close::new(Fd(self.fd)).build().flags(Flags::ASYNC);
        // SAFETY: nothing else owns or uses the descriptor.
        unsafe { self.ring.push(close, Addressee::Nobody) };
    }
}

impl Runtime {
    /// Runs the entry that `build` makes from the paths, which is all the memory it may name.
    async fn on_paths<const N: usize>(
        &self,
        paths: [&Path; N],
        kind: Kind,
        build: impl FnOnce([*const libc::c_char; N]) -> Entry,
    ) -> io::Result<usize> {
        let names = paths.iter().map(|path| CString::new(path.as_os_str().as_bytes()));
        let names = names.collect::<Result<Vec<_>, _>>()?;
        let entry = build(std::array::from_fn(|index| names[index].as_ptr()));
        // SAFETY: the entry names only `names`, whose bytes are on the heap.
        unsafe { self.0.ring.start(entry, kind, names) }.await.1
    }

    async fn open_with(&self, path: &Path, flags: i32) -> io::Result<DirectFile> {
        let open = |[path]: [_; 1]| {
            opcode::OpenAt::new(HERE, path).flags(flags | libc::O_CLOEXEC).mode(FILE_MODE).build()
        };
        match self.on_paths([path], Kind::Opens, open).await {
            Ok(fd) => {
                let (fd, ring, synced_length) = (fd as _, self.0.ring.clone(), Cell::new(0));
                Ok(DirectFile(Rc::new(Descriptor { fd, ring, synced_length })))
            }
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => Err(io::Error::new(
                io::ErrorKind::Unsupported,
                "the file system has no direct I/O (O_DIRECT); keep the data on ext4 or XFS",
            )),
            Err(error) => Err(error),
        }
    }

    async fn unlink(&self, path: &Path, flags: i32) -> io::Result<()> {
        let unlink = |[path]: [_; 1]| opcode::UnlinkAt::new(HERE, path).flags(flags).build();
        self.on_paths([path], Kind::Plain, unlink).await.map(drop)
    }
}

impl Disk for Runtime {
    type File = DirectFile;

    async fn create(&self, path: &Path) -> io::Result<DirectFile> {
        self.open_with(path, libc::O_RDWR | libc::O_DIRECT | libc::O_CREAT | libc::O_EXCL).await
    }

    async fn open(&self, path: &Path) -> io::Result<DirectFile> {
        self.open_with(path, libc::O_RDWR | libc::O_DIRECT).await
    }

    async fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        let rename = |[from, to]: [_; 2]| opcode::RenameAt::new(HERE, from, HERE, to).build();
        self.on_paths([from, to], Kind::Plain, rename).await.map(drop)
    }

    async fn link(&self, from: &Path, to: &Path) -> io::Result<()> {
        let link = |[from, to]: [_; 2]| opcode::LinkAt::new(HERE, from, HERE, to).build();
        self.on_paths([from, to], Kind::Plain, link).await.map(drop)
    }

    async fn remove(&self, path: &Path) -> io::Result<()> {
        self.unlink(path, 0).await
    }

    async fn create_dir(&self, path: &Path) -> io::Result<()> {
        let create = |[path]: [_; 1]| opcode::MkDirAt::new(HERE, path).mode(DIRECTORY_MODE).build();
        match self.on_paths([path], Kind::Plain, create).await {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(error),
            _ => Ok(()),
        }
    }

    async fn remove_dir(&self, path: &Path) -> io::Result<()> {
        self.unlink(path, libc::AT_REMOVEDIR).await
    }

    async fn sync_dir(&self, path: &Path) -> io::Result<()> {
        let directory = self.open_with(path, libc::O_RDONLY | libc::O_DIRECTORY).await?;
        directory.run(opcode::Fsync::new(directory.fd()).build()).await
    }

    async fn list(&self, path: &Path) -> io::Result<Vec<String>> {
        let name = |entry: std::fs::DirEntry| entry.file_name().to_string_lossy().into_owned();
        let names = std::fs::read_dir(path)?.map(|entry| entry.map(name));
        let mut names = names.collect::<io::Result<Vec<_>>>()?;
        names.sort_unstable();
        Ok(names)
    }

    async fn space(&self, path: &Path) -> io::Result<Space> {
        let volume = rustix::fs::statvfs(path)?;
        let bytes = |blocks: u64| blocks.saturating_mul(volume.f_frsize);
        Ok(Space { total_bytes: bytes(volume.f_blocks), free_bytes: bytes(volume.f_bavail) })
    }
}

impl DirectFile {
    fn fd(&self) -> Fd {
        Fd(self.0.fd)
    }

    /// For an entry that names this file and no memory.
    async fn run(&self, entry: Entry) -> io::Result<()> {
        // SAFETY: the clone keeps the descriptor open.
        unsafe { self.0.ring.start(entry, Kind::Plain, self.0.clone()) }.await.1.map(drop)
    }

    /// For an entry that names this file and the memory of `buffer`.
    async fn transfer(&self, entry: Entry, buffer: AlignedBuf) -> (AlignedBuf, io::Result<usize>) {
        // SAFETY: the buffer's bytes are on the heap, and the clone keeps the descriptor open.
        let operation = unsafe { self.0.ring.start(entry, Kind::Plain, (buffer, self.0.clone())) };
        let ((buffer, _), result) = operation.await;
        (buffer, result)
    }
}

fn transfer_length(bytes: usize) -> u32 {
    i32::try_from(bytes).expect("one transfer is under 2 GiB") as u32
}

impl File for DirectFile {
    async fn read_at(&self, offset: u64, length: usize) -> io::Result<AlignedBuf> {
        let mut buffer = AlignedBuf::with_capacity(length);
        let read = opcode::Read::new(self.fd(), buffer.spare_mut_ptr(), transfer_length(length));
        let (mut buffer, result) = self.transfer(read.offset(offset).build(), buffer).await;
        // SAFETY: the kernel wrote that many bytes at the start of the empty buffer.
        unsafe { buffer.advance(result?) };
        Ok(buffer)
    }

    async fn write_at(
        &self,
        offset: u64,
        buffer: AlignedBuf,
        durability: Durability,
    ) -> (AlignedBuf, io::Result<()>) {
        let flags = if durability == Durability::Synced { libc::RWF_DSYNC } else { 0 };
        let length = buffer.len();
        let write = opcode::Write::new(self.fd(), buffer.as_ptr(), transfer_length(length));
        let (buffer, result) =
            self.transfer(write.offset(offset).rw_flags(flags).build(), buffer).await;
        let whole = |written| match written == length {
            true => Ok(()),
            false => Err(io::Error::new(
                io::ErrorKind::WriteZero,
                format!("only {written} of {length} bytes were written"),
            )),
        };
        let written = result.and_then(whole);
        // Before Linux 6.7 and 6.1.64, ext4 does not sync the length that such a write gives a file.
        let may_extend = flags != 0 && offset + length as u64 > self.0.synced_length.get();
        (buffer, if may_extend && written.is_ok() { self.sync().await } else { written })
    }

    async fn sync(&self) -> io::Result<()> {
        let length = self.size().await?;
        self.run(opcode::Fsync::new(self.fd()).flags(FsyncFlags::DATASYNC).build()).await?;
        self.0.synced_length.update(|known| known.max(length));
        Ok(())
    }

    async fn allocate(&self, length: u64) -> io::Result<()> {
        self.run(opcode::Fallocate::new(self.fd(), length).build()).await
    }

    async fn size(&self) -> io::Result<u64> {
        // SAFETY: the descriptor is open for as long as `self` lives.
        let fd = unsafe { std::os::fd::BorrowedFd::borrow_raw(self.0.fd) };
        // The inode of an open file is in memory, so this does not wait for the device.
        Ok(rustix::fs::fstat(fd)?.st_size as u64)
    }
}
