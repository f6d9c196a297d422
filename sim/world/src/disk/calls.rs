//! [`Disk`] and [`File`] on a [`super::Drive`].

use std::cell::{Cell, RefMut};
use std::io;
use std::path::Path;
use std::rc::Rc;

use ringkv_env::{AlignedBuf, BLOCK_BYTES, Disk, Durability, File, Signal, Space};

use super::volume::{SharedInode, Volume};
use super::{Call, Counts, Failure};
use crate::SimEnv;

const EIO: i32 = 5;
const ENOSPC: i32 = 28;

pub struct SimFile {
    env: SimEnv,
    inode: Rc<SharedInode>,
}

fn assert_aligned(offset: u64, length: usize) -> usize {
    let aligned = (offset as usize | length).is_multiple_of(BLOCK_BYTES);
    assert!(aligned, "direct I/O of {length} bytes at {offset} is not aligned");
    offset as usize
}

fn report<T>(failure: Option<Failure>, result: io::Result<T>) -> io::Result<T> {
    if failure.is_some() { Err(io::Error::from_raw_os_error(EIO)) } else { result }
}

impl SimEnv {
    fn counts(&self) -> RefMut<'_, Counts> {
        RefMut::map(self.machine.drive().state.borrow_mut(), |state| &mut state.counts)
    }

    async fn submit<T: 'static>(
        &self,
        call: Call,
        effect: impl FnOnce(&mut Volume, Option<Failure>) -> T + 'static,
    ) -> T {
        self.halt_if_dead().await;
        let reply = Rc::new((Cell::new(None), Signal::default()));
        let sender = reply.clone();
        let effect = Box::new(move |volume: &mut Volume, failure| {
            sender.0.set(Some(effect(volume, failure)));
            sender.1.notify();
        });
        if self.machine.drive().submit(call, effect) {
            self.machine.power_cut();
        }
        let output = reply.1.wait_for(|| reply.0.take()).await;
        self.halt_if_dead().await;
        output
    }

    /// A call that happens whole or not at all.
    async fn atomic<T: 'static>(
        &self,
        call: Call,
        effect: impl FnOnce(&mut Volume) -> io::Result<T> + 'static,
    ) -> io::Result<T> {
        self.submit(call, |volume, failure| match failure {
            None | Some(Failure::Landed) => report(failure, effect(volume)),
            Some(_) => Err(io::Error::from_raw_os_error(EIO)),
        })
        .await
    }

    async fn at_path<T: 'static>(
        &self,
        call: Call,
        path: &Path,
        effect: impl FnOnce(&mut Volume, &Path) -> io::Result<T> + 'static,
    ) -> io::Result<T> {
        let path = path.to_owned();
        self.atomic(call, move |volume| effect(volume, &path)).await
    }
}

impl Disk for SimEnv {
    type File = SimFile;

    async fn create(&self, path: &Path) -> io::Result<SimFile> {
        let inode = self.at_path(Call::Directory, path, Volume::create).await?;
        Ok(SimFile { env: self.clone(), inode })
    }

    async fn open(&self, path: &Path) -> io::Result<SimFile> {
        let inode = self.at_path(Call::Lookup, path, Volume::open).await?;
        Ok(SimFile { env: self.clone(), inode })
    }

    async fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        assert_eq!(from.parent(), to.parent(), "a rename stays in one directory");
        let to = to.to_owned();
        self.at_path(Call::Directory, from, move |volume, from| volume.rename(from, &to)).await
    }

    async fn link(&self, from: &Path, to: &Path) -> io::Result<()> {
        let to = to.to_owned();
        self.at_path(Call::Directory, from, move |volume, from| volume.link(from, &to)).await
    }

    async fn remove(&self, path: &Path) -> io::Result<()> {
        self.at_path(Call::Directory, path, |volume, path| volume.remove(path)).await
    }

    async fn create_dir(&self, path: &Path) -> io::Result<()> {
        self.at_path(Call::Directory, path, Volume::create_dir).await
    }

    async fn remove_dir(&self, path: &Path) -> io::Result<()> {
        self.at_path(Call::Directory, path, |volume, path| volume.remove_dir(path)).await
    }

    async fn sync_dir(&self, path: &Path) -> io::Result<()> {
        let directory = self.machine.drive().state.borrow().volume.directory(path)?;
        let mark = directory.borrow().mark();
        self.atomic(Call::Directory, move |_| {
            directory.borrow_mut().sync(mark);
            Ok(())
        })
        .await
    }

    async fn list(&self, path: &Path) -> io::Result<Vec<String>> {
        let list = |volume: &mut Volume, path: &Path| Ok(volume.directory(path)?.borrow().list());
        self.at_path(Call::Lookup, path, list).await
    }

    async fn space(&self, _path: &Path) -> io::Result<Space> {
        self.atomic(Call::Lookup, |volume| Ok(volume.space())).await
    }
}

impl File for SimFile {
    async fn read_at(&self, offset: u64, length: usize) -> io::Result<AlignedBuf> {
        let (offset, inode) = (assert_aligned(offset, length), self.inode.clone());
        self.env.counts().reads += 1;
        self.env.counts().bytes_read += length as u64;
        self.env.atomic(Call::Read, move |_| Ok(inode.borrow().read(offset, length))).await
    }

    async fn write_at(
        &self,
        offset: u64,
        buffer: AlignedBuf,
        durability: Durability,
    ) -> (AlignedBuf, io::Result<()>) {
        let (offset, inode) = (assert_aligned(offset, buffer.len()), self.inode.clone());
        self.env.counts().writes += 1;
        self.env.counts().syncs += u64::from(durability == Durability::Synced);
        self.env.counts().bytes_written += buffer.len() as u64;
        self.env.executor().trace_bytes(&buffer);
        let random = self.env.executor().random.clone();
        let write = move |volume: &mut Volume, failure| {
            let end = offset + buffer.len();
            let grows = end > inode.borrow().length();
            let length_max = if grows { volume.length_max(&inode) } else { end };
            let full = (end > length_max).then(|| io::Error::from_raw_os_error(ENOSPC));
            let result = report(failure, full.map_or(Ok(()), Err));
            let durability = if result.is_ok() { durability } else { Durability::Unsynced };
            let indexes = offset / BLOCK_BYTES..length_max / BLOCK_BYTES;
            for (index, block) in indexes.zip(buffer.chunks(BLOCK_BYTES)) {
                let lands = match failure {
                    None | Some(Failure::Landed) => true,
                    Some(Failure::Lost) => false,
                    Some(Failure::Short) => random.one_in(2),
                };
                if lands {
                    inode.borrow_mut().write_block(index, block, durability);
                }
            }
            (buffer, result)
        };
        self.env.submit(Call::Write, write).await
    }

    async fn sync(&self) -> io::Result<()> {
        let (inode, mark) = (self.inode.clone(), self.inode.borrow().mark());
        self.env.counts().syncs += 1;
        let random = self.env.executor().random.clone();
        let sync = move |_: &mut Volume, failure| {
            match failure {
                None | Some(Failure::Landed) => inode.borrow_mut().sync(mark),
                Some(_) => inode.borrow_mut().fail_sync(&random),
            }
            report(failure, Ok(()))
        };
        self.env.submit(Call::Sync, sync).await
    }

    async fn allocate(&self, length: u64) -> io::Result<()> {
        let (length, inode) = (assert_aligned(length, 0), self.inode.clone());
        let allocate = move |volume: &mut Volume| {
            if length > volume.length_max(&inode) {
                return Err(io::Error::from_raw_os_error(ENOSPC));
            }
            inode.borrow_mut().extend_to(length);
            Ok(())
        };
        self.env.atomic(Call::Write, allocate).await
    }

    async fn size(&self) -> io::Result<u64> {
        let inode = self.inode.clone();
        self.env.atomic(Call::Lookup, move |_| Ok(inode.borrow().length() as u64)).await
    }
}
