//! Reads a span of one run from either end, through the cache, for a waiting request.
//!
//! Damage is recorded and stepped over, so the caller must consult the record afterwards.

use std::ops::Range;
use std::rc::Rc;

use ringkv_wire::peer::Scan;
use ringkv_wire::{Cut, KeyRef, Tokens};

use super::{Entry, Found, Page, PageKind, PageRef, Table};
use crate::codec::Span;
use crate::files::Window;
use crate::shard::Shard;
use crate::version::Run;
use crate::{Error, Host};

/// Each disk read is this many times as long as the last, up to the limit.
const READ_GROWTH: u32 = 4;
const READ_BYTES_MAX: u32 = 128 << 10;
/// A scan that may be longer must not push rows out of the cache. But it may as well turn out to
/// be short, so its first blocks are cached.
const CACHING_ROWS_MAX: u32 = 128;
const BLOCKS_ALWAYS_CACHED: usize = 2;

/// An index page, and those of its positions that are yet to be visited.
struct Level {
    page: Rc<Page>,
    within: Tokens,
    positions: Range<usize>,
}

pub(crate) struct Walk<'a, E: Host> {
    shard: &'a Shard<E>,
    scan: &'a Scan,
    tables: &'a [Rc<Table>],
    /// The one being read, and the positions of those to come.
    table: (usize, Range<usize>),
    summary: Option<Level>,
    section: Option<Level>,
    window: Window,
    read_bytes: u32,
    blocks_visited: usize,
    block: Option<Rc<Page>>,
    /// The offsets of the block's remaining entries, last first.
    remaining: Vec<u32>,
}

/// Those that may hold keys of the scan, given where each cut falls.
fn positions(scan: &Scan, count: usize, seek: impl Fn(&Cut) -> usize) -> Range<usize> {
    scan.span.after.as_ref().map_or(0, &seek)..count.min(seek(&scan.span.until) + 1)
}

fn take(positions: &mut Range<usize>, scan: &Scan) -> Option<usize> {
    if scan.reverse { positions.next_back() } else { positions.next() }
}

impl Level {
    fn take(&mut self, kind: PageKind, scan: &Scan) -> Option<PageRef> {
        let index = self.page.index()?;
        std::iter::from_fn(|| take(&mut self.positions, scan))
            .find_map(|at| index.page(at, kind, self.within))
    }
}

impl<'a, E: Host> Walk<'a, E> {
    pub(crate) async fn open(
        shard: &'a Shard<E>,
        run: &'a Run,
        scan: &'a Scan,
    ) -> Result<Self, Error> {
        let seek = |cut: &Cut| {
            run.tables.partition_point(|table| {
                table.tokens.last < cut.token() || !cut.is_before(table.last_key())
            })
        };
        let mut walk = Self {
            shard,
            scan,
            tables: &run.tables,
            table: (0, positions(scan, run.tables.len(), seek)),
            summary: None,
            section: None,
            window: Window::default(),
            read_bytes: 0,
            blocks_visited: 0,
            block: None,
            remaining: Vec::new(),
        };
        walk.step().await.map(|()| walk)
    }

    /// `None` once the span has ended.
    #[inline]
    pub(crate) fn key(&self) -> Option<KeyRef<'_>> {
        Some(Entry::key_at(self.block.as_ref()?.block(), *self.remaining.last()?))
    }

    /// What it has under that key. A row shares its block's memory.
    #[inline]
    pub(crate) fn found(&self) -> Option<Found> {
        let block = self.block.as_ref()?.block();
        Some(match Entry::decode(&mut &block[*self.remaining.last()? as usize..]).ok()? {
            Entry::Row(row) => Found::Row(row.to_part_of(block)),
            Entry::Pointer(_, pointer) => Found::Pointer(pointer),
        })
    }

    #[inline]
    pub(crate) async fn step(&mut self) -> Result<(), Error> {
        self.remaining.pop();
        if self.remaining.is_empty() { Box::pin(self.refill()).await } else { Ok(()) }
    }

    async fn refill(&mut self) -> Result<(), Error> {
        let scan = self.scan;
        while self.remaining.is_empty() {
            self.shard.pace().await?;
            if let Some(block) = self.section.as_mut().and_then(|it| it.take(PageKind::Block, scan))
            {
                self.read_block(block).await?;
            } else if let Some(index) =
                self.summary.as_mut().and_then(|it| it.take(PageKind::Index, scan))
            {
                self.section = self.descend(index).await?;
            } else if let Some(at) = take(&mut self.table.1, scan) {
                (self.table.0, self.window) = (at, Window::default());
                self.summary = self.descend(self.tables[at].summary_page()).await?;
            } else {
                break;
            }
        }
        Ok(())
    }

    async fn descend(&self, index: PageRef) -> Result<Option<Level>, Error> {
        if index.tokens.overlap(self.scan.span.tokens()).is_none() {
            return Ok(None);
        }
        let page = self.shard.page(&self.tables[self.table.0], index).await?;
        Ok(page.and_then(|page| {
            let positions =
                page.index().map(|it| positions(self.scan, it.len(), |cut| it.seek_cut(cut)))?;
            Some(Level { page, within: index.tokens, positions })
        }))
    }

    async fn read_block(&mut self, place: PageRef) -> Result<(), Error> {
        let (shard, table) = (self.shard, &self.tables[self.table.0]);
        let key = (table.file.name.id, place.span.offset);
        self.blocks_visited += 1;
        let is_short =
            self.scan.rows_max <= CACHING_ROWS_MAX || self.blocks_visited <= BLOCKS_ALWAYS_CACHED;
        self.block = shard.cache.page(key);
        if self.block.is_none() {
            self.read_around(table, place.span).await;
            let decode = |bytes| Page::decode(PageKind::Block, key.0, key.1, bytes).ok();
            self.block = match self.window.get(place.span).and_then(decode) {
                Some(block) => Some(block.into()),
                None => shard.page(table, place).await?,
            };
            if let Some(block) = self.block.clone().filter(|_| is_short) {
                shard.cache.insert_page(key, block);
                shard.consider_repacking();
            }
        }

        let block = self.block.as_ref().map_or(&[][..], |block| &block.block()[..]);
        let (span, key) = (&self.scan.span, |&offset: &u32| Entry::key_at(block, offset));
        let is_early = |key: KeyRef<'_>| {
            key.token() < place.tokens.first
                || span.after.as_ref().is_some_and(|it| !it.is_before(key))
        };
        let is_late =
            |key: KeyRef<'_>| key.token() > place.tokens.last || span.until.is_before(key);
        self.remaining.extend(Entry::offsets_in(block));
        self.remaining.truncate(self.remaining.partition_point(|at| !is_late(key(at))));
        self.remaining.drain(..self.remaining.partition_point(|at| is_early(key(at))));
        if !self.scan.reverse {
            self.remaining.reverse();
        }
        Ok(())
    }

    /// Whatever goes wrong here is settled block by block.
    async fn read_around(&mut self, table: &Table, block: Span) {
        if self.window.get(block).is_none() {
            // The first read is of the blocks that will probably fill the page.
            let row_bytes = table.file.bytes.get() / u64::from(table.entries.max(1));
            let to_fill =
                (u64::from(self.scan.rows_max) * row_bytes).div_ceil(block.length.max(1).into());
            let in_span = self.section.as_ref().map_or(0, |it| it.positions.len() as u64);
            let likely = (1 + to_fill.min(in_span)) * u64::from(block.length);
            let length =
                (likely.min(READ_BYTES_MAX.into()) as u32).max(self.read_bytes).max(block.length);
            let lead = if self.scan.reverse { length - block.length } else { 0 };
            let span = Span { offset: block.offset.saturating_sub(lead), length };
            let _permit = self.shard.reading.take(length as usize).await;
            self.window = self.shard.files.read(table.file.name, span).await.unwrap_or_default();
            self.read_bytes = READ_BYTES_MAX.min(length.saturating_mul(READ_GROWTH));
        }
    }
}
