//! A shard's numbered files: their names, handles, lifetimes and verified reads.

use std::cell::{Cell, RefCell};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::{fmt, io, mem};

use ahash::RandomState;
use quick_cache::UnitWeighter;
use quick_cache::unsync::Cache;
use ringkv_env::{AlignedBuf, BLOCK_BYTES, Durability, File, Signal};
use ringkv_wire::Histogram;
use ringkv_wire::limits::SHARDS_MAX;

use crate::codec::{CUT_SHORT, Malformed, Span};
use crate::error::During;
use crate::{Error, Host, Options, ShardHome};

pub(crate) const MISSING: Malformed = Malformed("the file is missing");

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum FileKind {
    Log = 0,
    Values = 1,
    Table = 2,
}

impl FileKind {
    pub(crate) const ALL: [Self; 3] = [Self::Log, Self::Values, Self::Table];

    fn extension(self) -> &'static str {
        ["log", "val", "sst"][self as usize]
    }
}

/// The id is a rising serial number times 1,024 plus the number of the shard that made the file.
/// So it is unique on the node, and shards can exchange files.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct FileName {
    pub id: u64,
    pub kind: FileKind,
}

impl FileName {
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let (id, extension) = text.split_once('.')?;
        let kind = FileKind::ALL.into_iter().find(|kind| kind.extension() == extension)?;
        let name = Self { id: u64::from_str_radix(id, 16).ok()?, kind };
        (name.to_string() == text).then_some(name)
    }

    pub(crate) fn serial(self) -> u64 {
        self.id / u64::from(SHARDS_MAX)
    }
}

impl fmt::Display for FileName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}.{}", self.id, self.kind.extension())
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct FileInfo {
    pub name: FileName,
    pub bytes: u64,
    /// Whether it may be overwritten as a log segment. A file from an earlier start may not be,
    /// since another shard can have a link to it.
    pub recyclable: bool,
}

/// Keeps a file on disk. Versions, readers and the last durable manifest each hold one, and the
/// file goes to the trash when the last of them lets go.
pub(crate) struct StoredFile {
    pub name: FileName,
    pub bytes: Cell<u64>,
    pub recyclable: Cell<bool>,
    trash: Rc<Trash>,
}

/// Files that nothing refers to any more.
#[derive(Default)]
pub(crate) struct Trash {
    pub files: RefCell<Vec<FileInfo>>,
    pub filled: Signal,
}

impl StoredFile {
    pub(crate) fn new(name: FileName, bytes: u64, trash: &Rc<Trash>) -> Rc<Self> {
        Rc::new(Self { name, bytes: bytes.into(), recyclable: false.into(), trash: trash.clone() })
    }
}

impl Drop for StoredFile {
    fn drop(&mut self) {
        let (bytes, recyclable) = (self.bytes.get(), self.recyclable.get());
        self.trash.files.borrow_mut().push(FileInfo { name: self.name, bytes, recyclable });
        self.trash.filled.notify();
    }
}

/// Whole blocks read from a file.
#[derive(Default)]
pub(crate) struct Window {
    offset: u64,
    pub bytes: AlignedBuf,
}

impl Window {
    pub(crate) fn get(&self, span: Span) -> Option<&[u8]> {
        let start = u64::from(span.offset).checked_sub(self.offset)? as usize;
        self.bytes.get(start..start + span.length as usize)
    }
}

type Handles<F> = Cache<u64, Rc<F>, UnitWeighter, RandomState>;

pub(crate) struct Files<E: Host> {
    env: E,
    pub dir: PathBuf,
    shard: u16,
    pub next_serial: Cell<u64>,
    pub trash: Rc<Trash>,
    handles: RefCell<Handles<E::File>>,
    pub reads: RefCell<Histogram>,
    pub synced_writes: RefCell<Histogram>,
    pub written_bytes: Cell<u64>,
}

impl<E: Host> Files<E> {
    pub(crate) fn new(env: &E, home: &ShardHome, options: &Options, hasher: RandomState) -> Self {
        let handles_max = options.open_files_max as u64;
        Self {
            env: env.clone(),
            dir: home.dir.clone(),
            shard: home.shard,
            next_serial: 0.into(),
            trash: Rc::default(),
            handles: Cache::with(handles_max, UnitWeighter, hasher, Default::default()).into(),
            reads: RefCell::default(),
            synced_writes: RefCell::default(),
            written_bytes: 0.into(),
        }
    }

    pub(crate) fn path(&self, name: FileName) -> PathBuf {
        self.dir.join(name.to_string())
    }

    pub(crate) fn damaged(&self, name: FileName, offset: u64, cause: Malformed) -> Error {
        Error::Damaged { path: self.path(name).into(), offset, cause: cause.0 }
    }

    /// Takes a name that has never been used.
    pub(crate) fn reserve(&self, kind: FileKind) -> Rc<StoredFile> {
        let serial = self.next_serial.replace(self.next_serial.get() + 1);
        let id = serial * u64::from(SHARDS_MAX) + u64::from(self.shard);
        StoredFile::new(FileName { id, kind }, 0, &self.trash)
    }

    pub(crate) async fn create(&self, name: FileName) -> Result<E::File, Error> {
        let path = self.path(name);
        self.env.create(&path).await.during("create", &path)
    }

    pub(crate) async fn open(&self, name: FileName) -> Result<Rc<E::File>, Error> {
        if let Some(handle) = self.handles.borrow().get(&name.id) {
            return Ok(handle.clone());
        }
        let path = self.path(name);
        let handle = match self.env.open(&path).await {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                return Err(self.damaged(name, 0, MISSING));
            }
            opened => Rc::new(opened.during("open", &path)?),
        };
        self.handles.borrow_mut().insert(name.id, handle.clone());
        Ok(handle)
    }

    pub(crate) fn close(&self, name: FileName) {
        self.handles.borrow_mut().remove(&name.id);
    }

    /// Reads the blocks around a span, or those of them that exist.
    pub(crate) async fn read(&self, name: FileName, span: Span) -> Result<Window, Error> {
        let lead = span.offset as usize % BLOCK_BYTES;
        let offset = u64::from(span.offset) - lead as u64;
        let length = (lead + span.length as usize).next_multiple_of(BLOCK_BYTES);
        let handle = self.open(name).await?;
        let start = self.env.now();
        let bytes = handle.read_at(offset, length).await;
        self.reads.borrow_mut().record(self.env.now() - start);
        let bytes = self.check("read", name, bytes)?;
        Ok(Window { offset, bytes })
    }

    /// Bytes that fail to decode are read once more, since the fault may have been in transit.
    pub(crate) async fn load<T>(
        &self,
        name: FileName,
        span: Span,
        decode: impl Fn(&[u8]) -> Result<T, Malformed>,
    ) -> Result<T, Error> {
        let mut is_last_try = false;
        loop {
            match self.read(name, span).await?.get(span).ok_or(CUT_SHORT).and_then(&decode) {
                Ok(decoded) => return Ok(decoded),
                Err(cause) if is_last_try => {
                    return Err(self.damaged(name, span.offset.into(), cause));
                }
                Err(_) => is_last_try = true,
            }
        }
    }

    pub(crate) async fn write(
        &self,
        (name, handle): (FileName, &E::File),
        offset: u64,
        buffer: AlignedBuf,
        durability: Durability,
    ) -> Result<AlignedBuf, Error> {
        self.count_written(buffer.len());
        let start = self.env.now();
        let (buffer, result) = handle.write_at(offset, buffer, durability).await;
        if durability == Durability::Synced {
            self.synced_writes.borrow_mut().record(self.env.now() - start);
        }
        self.check("write", name, result).map(|()| buffer)
    }

    pub(crate) fn count_written(&self, bytes: usize) {
        self.written_bytes.set(self.written_bytes.get() + bytes as u64);
    }

    pub(crate) fn check<T>(
        &self,
        action: &'static str,
        name: FileName,
        result: io::Result<T>,
    ) -> Result<T, Error> {
        result.map_err(|cause| Error::io(action, &self.path(name), cause))
    }
}

/// The numbered files in a directory, sorted.
pub(crate) async fn list(env: &impl Host, dir: &Path) -> Result<Vec<FileName>, Error> {
    let names = env.list(dir).await.during("list", dir)?;
    Ok(names.iter().filter_map(|name| FileName::parse(name)).collect())
}

/// Writes a new file from start to end. After an error the file is of no use.
pub(crate) struct Appender<'a, E: Host> {
    files: &'a Files<E>,
    pub file: Rc<StoredFile>,
    handle: E::File,
    chunk_bytes: usize,
    pub buffer: AlignedBuf,
}

impl<'a, E: Host> Appender<'a, E> {
    pub(crate) async fn create(
        files: &'a Files<E>,
        kind: FileKind,
        chunk_bytes: usize,
    ) -> Result<Self, Error> {
        let file = files.reserve(kind);
        let handle = files.create(file.name).await?;
        let buffer = AlignedBuf::with_capacity(2 * chunk_bytes);
        Ok(Self { files, file, handle, chunk_bytes, buffer })
    }

    /// Where the next byte added to the buffer will be in the file.
    pub(crate) fn offset(&self) -> u64 {
        self.file.bytes.get() + self.buffer.len() as u64
    }

    pub(crate) fn is_full(&self) -> bool {
        self.buffer.len() >= self.chunk_bytes.max(BLOCK_BYTES)
    }

    /// Writes out the buffer's whole blocks.
    pub(crate) async fn spill(&mut self) -> Result<(), Error> {
        let mut buffer = mem::take(&mut self.buffer);
        let whole = buffer.len() - buffer.len() % BLOCK_BYTES;
        let tail = buffer[whole..].to_vec();
        buffer.resize(whole);
        let offset = self.file.bytes.replace(self.file.bytes.get() + whole as u64);
        let file = (self.file.name, &self.handle);
        self.buffer = self.files.write(file, offset, buffer, Durability::Unsynced).await?;
        self.buffer.clear();
        self.buffer.extend_from_slice(&tail);
        Ok(())
    }

    pub(crate) async fn finish(mut self) -> Result<Rc<StoredFile>, Error> {
        self.buffer.pad_to_block();
        if !self.buffer.is_empty() {
            self.spill().await?;
        }
        self.files.check("sync", self.file.name, self.handle.sync().await)?;
        Ok(self.file)
    }
}
