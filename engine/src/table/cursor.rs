//! Reads a run in key order, in large chunks and past the cache. It records damage and steps over
//! it, so that background work goes on.

use std::rc::Rc;

use ringkv_wire::{KeyRef, Token, Tokens};

use super::{Entry, Page, PageKind, PageRef, Table};
use crate::codec::Span;
use crate::files::Window;
use crate::shard::Shard;
use crate::version::Run;
use crate::{Error, Host};

/// Where reading begins.
#[derive(Clone, Default)]
pub(crate) struct Start {
    pub token: Token,
    /// Unless it is empty, this key and all before it are left out.
    pub after: Vec<u8>,
    /// Also read the filters, only to check them.
    pub checks_filters: bool,
}

impl Start {
    pub(crate) fn after(&self) -> Option<KeyRef<'_>> {
        KeyRef::parse_prefix(&self.after).ok()
    }
}

/// An index page and how far it has been followed.
struct Level {
    page: Page,
    within: Tokens,
    next: usize,
}

impl Level {
    fn new(page: Page, within: Tokens, start: &Start) -> Self {
        let next = page.index().map_or(0, |index| {
            let after = start.after().map_or(0, |key| index.seek(key));
            after.max(index.seek_token(start.token.max(within.first)))
        });
        Self { page, within, next }
    }

    fn peek(&self, kind: PageKind) -> Option<PageRef> {
        self.page.index()?.page(self.next, kind, self.within)
    }

    fn take(&mut self, kind: PageKind) -> Option<PageRef> {
        self.peek(kind).inspect(|_| self.next += 1)
    }
}

pub(crate) struct Cursor<'a, E: Host> {
    shard: &'a Shard<E>,
    start: Rc<Start>,
    tables: Rc<Vec<Rc<Table>>>,
    /// The table after the one being read.
    next_table: usize,
    summary: Option<Level>,
    section: Option<Level>,
    window: Window,
    block: Page,
    /// The tokens and offsets of the block's remaining entries, last first.
    remaining: Vec<(Token, u32)>,
}

impl<'a, E: Host> Cursor<'a, E> {
    pub(crate) async fn open(
        shard: &'a Shard<E>,
        run: &Run,
        start: Rc<Start>,
    ) -> Result<Self, Error> {
        let next_table = run.tables.partition_point(|table| {
            table.tokens.last < start.token || start.after().is_some_and(|key| table.is_before(key))
        });
        let mut cursor = Self {
            shard,
            start,
            tables: run.tables.clone(),
            next_table,
            summary: None,
            section: None,
            window: Window::default(),
            block: Page::Block(Default::default()),
            remaining: Vec::new(),
        };
        cursor.refill().await?;
        Ok(cursor)
    }

    /// The current entry's token, or `None` if a refill is due or the run has ended.
    #[inline]
    pub(crate) fn token(&self) -> Option<Token> {
        self.remaining.last().map(|&(token, _)| token)
    }

    #[inline]
    pub(crate) fn entry(&self) -> Entry<'_> {
        let &(_, offset) = self.remaining.last().expect("the cursor is on an entry");
        Entry::decode(&mut &self.block.block()[offset as usize..]).expect("the block was checked")
    }

    #[inline]
    pub(crate) fn step(&mut self) {
        self.remaining.pop();
    }

    /// Reads on until there is a current entry or the run ends.
    pub(crate) async fn refill(&mut self) -> Result<(), Error> {
        while self.remaining.is_empty() {
            self.shard.pace().await?;
            if let Some(block) = self.section.as_mut().and_then(|level| level.take(PageKind::Block))
            {
                self.read_block(block).await?;
            } else if let Some(summary) = &mut self.summary {
                let filter = summary.peek(PageKind::Filter).filter(|_| self.start.checks_filters);
                match summary.take(PageKind::Index) {
                    Some(index) => self.section = self.descend(index).await?,
                    None => (self.summary, self.section) = (None, None),
                }
                if let Some(filter) = filter {
                    self.salvage(filter).await?;
                }
            } else if let Some(table) = self.tables.get(self.next_table) {
                self.next_table += 1;
                self.window = Window::default();
                self.summary = self.descend(table.summary_page()).await?;
            } else {
                break;
            }
        }
        Ok(())
    }

    fn table(&self) -> &Table {
        &self.tables[self.next_table - 1]
    }

    async fn descend(&self, index: PageRef) -> Result<Option<Level>, Error> {
        Ok(self.salvage(index).await?.map(|page| Level::new(page, index.tokens, &self.start)))
    }

    async fn salvage(&self, page: PageRef) -> Result<Option<Page>, Error> {
        let (shard, table) = (self.shard, self.table());
        let loaded = Box::pin(shard.patiently(async || shard.load_page(table, page).await)).await;
        shard.unless_damaged(loaded, || table.damage_to(page))
    }

    async fn read_block(&mut self, place: PageRef) -> Result<(), Error> {
        let (name, span) = (self.table().file.name, place.span);
        if self.window.get(span).is_none() {
            let length = span.length.max(self.shard.options.chunk_bytes as u32);
            // Whatever goes wrong with the chunk is settled block by block.
            self.window =
                self.shard.files.read(name, Span { length, ..span }).await.unwrap_or_default();
        }
        let decode = |bytes| Page::decode(PageKind::Block, name.id, span.offset, bytes).ok();
        self.block = match self.window.get(span).and_then(decode) {
            Some(block) => block,
            None => match self.salvage(place).await? {
                Some(block) => block,
                None => return Ok(()),
            },
        };

        let (block, after) = (self.block.block(), self.start.after());
        let mut rest = &block[..];
        loop {
            let offset = (block.len() - rest.len()) as u32;
            let Ok(entry) = Entry::decode(&mut rest) else { break };
            let (key, token) = (entry.key(), entry.key().token());
            if place.tokens.contains(token) && token >= self.start.token && Some(key) > after {
                self.remaining.push((token, offset));
            }
        }
        self.remaining.reverse();
        Ok(())
    }
}
