//! Writes entries, which arrive in key order, as the tables of one run.

use std::mem;
use std::rc::Rc;

use ringkv_env::BLOCK_BYTES;
use ringkv_wire::{KeyRef, Timestamp, Token, Tokens};

use super::index::Index;
use super::{Entry, Table, page};
use crate::codec::{Compressor, Span};
use crate::files::{Appender, FileKind};
use crate::shard::Shard;
use crate::{Error, Host};

/// A section ends when its index or its filter is as long as this many blocks.
const SECTION_PAGE_BLOCKS: usize = 3;
/// Only very long keys make a summary this large.
const SUMMARY_BYTES_MAX: usize = 64 << 10;
/// Tables grow with the shard, so that the manifest lists about this many at most.
const TABLES_AIM: u64 = 2048;
const TABLE_BYTES_MAX: u64 = 1 << 30;

pub(crate) struct RunWriter<'a, E: Host> {
    shard: &'a Shard<E>,
    pub table_bytes: u64,
    open: Option<TableWriter<'a, E>>,
    pub finished: Vec<Rc<Table>>,
}

impl<'a, E: Host> RunWriter<'a, E> {
    pub(crate) fn new(shard: &'a Shard<E>) -> Self {
        let grown = shard.version().table_bytes / TABLES_AIM;
        let table_bytes = grown.max(shard.options.table_bytes as u64).min(TABLE_BYTES_MAX);
        Self { shard, table_bytes, open: None, finished: Vec::new() }
    }

    pub(crate) async fn add(&mut self, entry: Entry<'_>) -> Result<(), Error> {
        let table = match &mut self.open {
            Some(table) => table,
            none => none.insert(TableWriter::create(self.shard, entry.key().token()).await?),
        };
        if !table.add(&entry) {
            return Ok(());
        }
        if table.out.offset() >= self.table_bytes
            || table.summary.memory_bytes() >= SUMMARY_BYTES_MAX
        {
            self.finish_table().await?;
        } else if table.out.is_full() {
            table.out.spill().await?;
        }
        self.shard.pace().await
    }

    async fn finish_table(&mut self) -> Result<(), Error> {
        if let Some(table) = self.open.take() {
            self.finished.push(Box::pin(table.finish()).await?.into());
        }
        Ok(())
    }

    pub(crate) async fn finish(mut self) -> Result<Vec<Rc<Table>>, Error> {
        self.finish_table().await?;
        Ok(self.finished)
    }
}

struct TableWriter<'a, E: Host> {
    out: Appender<'a, E>,
    compressor: Compressor,
    block_bytes: usize,
    block: Vec<u8>,
    /// How much `block` can hold and still end at a boundary.
    block_room: usize,
    /// Where the last entry starts in `block`.
    last_at: usize,
    index: Index,
    hashes: Vec<u64>,
    summary: Index,
    first: Token,
    highest: Timestamp,
    entries: u32,
}

impl<'a, E: Host> TableWriter<'a, E> {
    async fn create(shard: &'a Shard<E>, first: Token) -> Result<Self, Error> {
        let options = &shard.options;
        Ok(Self {
            out: Appender::create(&shard.files, FileKind::Table, options.chunk_bytes).await?,
            compressor: Compressor::default(),
            block_bytes: options.block_bytes,
            block: Vec::new(),
            block_room: options.block_bytes - page::HEADER_BYTES,
            last_at: 0,
            index: Index::default(),
            hashes: Vec::new(),
            summary: Index::default(),
            first,
            highest: Timestamp::default(),
            entries: 0,
        })
    }

    /// Says whether the entry began a new block.
    #[inline]
    fn add(&mut self, entry: &Entry<'_>) -> bool {
        let is_full =
            !self.block.is_empty() && self.block.len() + entry.encoded_bytes() > self.block_room;
        if is_full {
            self.end_block(Some(entry.key().token()));
        }
        self.last_at = self.block.len();
        entry.encode(&mut self.block);
        self.hashes.push(page::filter_hash(entry.key()));
        self.highest = self.highest.max(entry.timestamp());
        self.entries += 1;
        is_full
    }

    /// `next` is the token that follows, unless the table ends here.
    fn end_block(&mut self, next: Option<Token>) {
        let mut block = mem::take(&mut self.block);
        let last = key_at(&block, self.last_at);
        let bound = if next == Some(last.token()) { last.bytes() } else { &[] };

        // A block that ends on a boundary lets the next one be read with a single sector.
        let place = (self.out.file.name.id, self.out.offset());
        let contents = (self.compressor.pack(&block), block.len());
        let padding = (self.block_bytes, self.block_bytes / 8);
        let span = page::encode(&mut self.out.buffer, place, contents, padding);
        self.index.push(last.token(), bound, &[span]);

        let filter_bytes = self.hashes.len() * page::FILTER_BITS_PER_KEY / 8;
        let page_bytes = filter_bytes.max(self.index.memory_bytes());
        if next.is_none() || page_bytes >= SECTION_PAGE_BLOCKS * self.block_bytes {
            let index = mem::take(&mut self.index).encode();
            let filter = page::encode_filter(&self.hashes);
            let spans = [self.put_page(&index, 1), self.put_page(&filter, 1)];
            self.summary.push(last.token(), bound, &spans);
            self.hashes.clear();
        }

        let start = self.out.offset() as usize + page::HEADER_BYTES;
        self.block_room = (start + self.block_bytes / 2).next_multiple_of(self.block_bytes) - start;
        block.clear();
        self.block = block;
    }

    fn put_page(&mut self, plain: &[u8], align: usize) -> Span {
        let place = (self.out.file.name.id, self.out.offset());
        page::encode(&mut self.out.buffer, place, (plain, plain.len()), (align, align))
    }

    async fn finish(mut self) -> Result<Table, Error> {
        let last = key_at(&self.block, self.last_at);
        let (tokens, last_key) =
            (Tokens { first: self.first, last: last.token() }, last.bytes().into());
        self.end_block(None);
        let summary = self.put_page(&self.summary.encode(), BLOCK_BYTES);
        let Self { out, highest, entries, .. } = self;
        Ok(Table { file: out.finish().await?, summary, tokens, highest, entries, last_key })
    }
}

fn key_at(block: &[u8], at: usize) -> KeyRef<'_> {
    Entry::decode(&mut &block[at..]).expect("an entry was just encoded there").key()
}
