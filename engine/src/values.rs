//! Large rows, which tables only point to. They lie in old log segments, or in value files that
//! the engine packs when it moves them.

use std::rc::Rc;

use bytes::{Buf, BufMut, Bytes};
use ringkv_wire::{KeyRef, Row, RowRef, Timestamp, Tokens};

use crate::codec::{BAD_CHECKSUM, Compressor, Malformed, Span, unpack};
use crate::damage::Damage;
use crate::files::{Appender, FileKind, StoredFile};
use crate::shard::Shard;
use crate::{Error, Host};

/// Stands for a large row, with all that is needed to order, expire and compare it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Pointer {
    pub timestamp: Timestamp,
    pub expiry: Timestamp,
    pub file: u64,
    pub span: Span,
    /// More than the span's length if the row is compressed.
    pub row_bytes: u32,
    pub has_terms: bool,
    /// The hash of the row's digest, which doubles as its checksum.
    pub hash: u64,
}

impl Pointer {
    pub(crate) const BYTES: usize = 44;
    /// In the stored `row_bytes`.
    const TERMS_FLAG: u32 = 1 << 31;

    pub(crate) fn to(row: RowRef<'_>, file: u64, span: Span) -> Self {
        Self {
            timestamp: row.timestamp(),
            expiry: row.expiry().unwrap_or_default(),
            file,
            span,
            row_bytes: row.bytes().len() as u32,
            has_terms: row.has_terms(),
            hash: row.digest().hash,
        }
    }

    pub(crate) fn encode(&self, out: &mut Vec<u8>) {
        out.put_u64_le(self.timestamp.0);
        out.put_u64_le(self.expiry.0);
        out.put_u64_le(self.file);
        self.span.encode(out);
        out.put_u32_le(self.row_bytes | if self.has_terms { Self::TERMS_FLAG } else { 0 });
        out.put_u64_le(self.hash);
    }

    pub(crate) fn decode(mut bytes: &[u8]) -> Result<Self, Malformed> {
        let flagged = Self {
            timestamp: Timestamp(bytes.try_get_u64_le()?),
            expiry: Timestamp(bytes.try_get_u64_le()?),
            file: bytes.try_get_u64_le()?,
            span: Span::decode(&mut bytes)?,
            row_bytes: bytes.try_get_u32_le()?,
            has_terms: false,
            hash: bytes.try_get_u64_le()?,
        };
        let row_bytes = flagged.row_bytes & !Self::TERMS_FLAG;
        Ok(Self { row_bytes, has_terms: row_bytes != flagged.row_bytes, ..flagged })
    }

    pub(crate) fn decode_row(&self, stored: &[u8]) -> Result<Row, Malformed> {
        let plain = unpack(stored, self.row_bytes as usize)?;
        if xxhash_rust::xxh3::xxh3_64(&plain) != self.hash {
            return Err(BAD_CHECKSUM);
        }
        Ok(Row::parse(Bytes::from(plain.into_owned()))?)
    }
}

impl<E: Host> Shard<E> {
    pub(crate) async fn load_value(
        &self,
        file: &StoredFile,
        pointer: &Pointer,
    ) -> Result<Row, Error> {
        self.files.load(file.name, pointer.span, |stored| pointer.decode_row(stored)).await
    }

    /// For background tasks: gives `None` and records the damage if the row cannot be had.
    pub(crate) async fn salvage_value(
        &self,
        file: &StoredFile,
        key: KeyRef<'_>,
        pointer: &Pointer,
    ) -> Result<Option<Row>, Error> {
        let loaded = self.patiently(async || self.load_value(file, pointer).await).await;
        self.unless_damaged(loaded, || value_damage(file, key, pointer))
    }
}

pub(crate) fn value_damage(file: &StoredFile, key: KeyRef<'_>, pointer: &Pointer) -> Damage {
    let tokens = Tokens::only(key.token());
    let offset = pointer.span.offset.into();
    Damage { file: file.name, offset, tokens, lost_up_to: None, table: None }
}

/// Packs large rows into new value files.
pub(crate) struct ValueWriter<'a, E: Host> {
    shard: &'a Shard<E>,
    open: Option<Appender<'a, E>>,
    finished: Vec<Rc<StoredFile>>,
    compressor: Compressor,
}

impl<'a, E: Host> ValueWriter<'a, E> {
    pub(crate) fn new(shard: &'a Shard<E>) -> Self {
        Self { shard, open: None, finished: Vec::new(), compressor: Compressor::default() }
    }

    /// Gives `old` as it is once it points to the new copy of its row.
    pub(crate) async fn add(&mut self, row: RowRef<'_>, old: Pointer) -> Result<Pointer, Error> {
        let options = &self.shard.options;
        let out = match &mut self.open {
            Some(out) => out,
            none => none.insert(
                Appender::create(&self.shard.files, FileKind::Values, options.chunk_bytes).await?,
            ),
        };
        let stored = self.compressor.pack(row.bytes());
        let span = Span::new(out.offset(), stored.len());
        let pointer = Pointer { file: out.file.name.id, span, ..old };
        out.buffer.extend_from_slice(stored);
        if out.offset() >= options.segment_bytes as u64 {
            self.finish_file().await?;
        } else if out.is_full() {
            out.spill().await?;
        }
        Ok(pointer)
    }

    async fn finish_file(&mut self) -> Result<(), Error> {
        if let Some(out) = self.open.take() {
            let file = out.finish().await?;
            file.recyclable.set(true);
            self.finished.push(file);
        }
        Ok(())
    }

    pub(crate) async fn finish(mut self) -> Result<Vec<Rc<StoredFile>>, Error> {
        self.finish_file().await?;
        Ok(self.finished)
    }
}
