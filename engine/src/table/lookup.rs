//! Finds one key in one table, through the cache.

use std::iter::zip;
use std::rc::Rc;

use ringkv_wire::{KeyRef, Row};
use smallvec::SmallVec;

use super::{Entry, Page, PageKind, PageRef, Table};
use crate::shard::Shard;
use crate::values::Pointer;
use crate::{Error, Host};

const RUNS_INLINE: usize = 16;

pub(crate) enum Found {
    Row(Row),
    Pointer(Pointer),
}

/// The page that `parent`, which is `within`, gives for `key`.
fn child(parent: &Page, within: PageRef, kind: PageKind, key: KeyRef<'_>) -> Option<PageRef> {
    let index = parent.index()?;
    index.page(index.seek(key), kind, within.tokens)
}

impl<E: Host> Shard<E> {
    /// Damage is recorded and gives `None`, so the caller must consult the record afterwards.
    pub(crate) async fn find_in(
        &self,
        table: &Table,
        key: KeyRef<'_>,
    ) -> Result<Option<Found>, Error> {
        let root = table.summary_page();
        let Some(summary) = self.page(table, root).await? else { return Ok(None) };
        let Some(filter) = child(&summary, root, PageKind::Filter, key) else { return Ok(None) };
        if self.page(table, filter).await?.is_some_and(|filter| filter.rules_out(key)) {
            return Ok(None);
        }
        let Some(section) = child(&summary, root, PageKind::Index, key) else { return Ok(None) };
        let Some(index) = self.page(table, section).await? else { return Ok(None) };
        let Some(place) = child(&index, section, PageKind::Block, key) else { return Ok(None) };
        let Some(block) = self.page(table, place).await? else { return Ok(None) };
        let mut entries = Entry::all_in(block.block());
        Ok(entries.find(|entry| entry.key() == key).map(|entry| match entry {
            Entry::Row(row) => Found::Row(row.to_row()),
            Entry::Pointer(_, pointer) => Found::Pointer(pointer),
        }))
    }

    /// Those of `tables` that the cached pages do not prove to lack `key`. Each step is a cache miss
    /// or two, and is taken for all the tables in one loop so that the CPU waits for them together.
    pub(crate) fn unless_ruled_out<'a>(
        &self,
        tables: impl Iterator<Item = &'a Table>,
        key: KeyRef<'_>,
    ) -> impl Iterator<Item = &'a Table> {
        type Each<T> = SmallVec<T, RUNS_INLINE>;
        let cached =
            |it: &Table, page: PageRef| self.cache.page((it.file.name.id, page.span.offset));
        let tables: Each<_> = tables.collect();
        let summaries: Each<_> = tables.iter().map(|it| cached(it, it.summary_page())).collect();
        let places: Each<_> = zip(&tables, &summaries)
            .map(|(it, summary)| child(summary.as_ref()?, it.summary_page(), PageKind::Filter, key))
            .collect();
        let filters: Each<_> = zip(&tables, places).map(|(it, place)| cached(it, place?)).collect();
        let left = zip(tables, filters)
            .filter(move |(_, filter)| filter.as_ref().is_none_or(|it| !it.rules_out(key)));
        left.map(|(table, _)| table)
    }

    pub(super) async fn page(
        &self,
        table: &Table,
        page: PageRef,
    ) -> Result<Option<Rc<Page>>, Error> {
        let key = (table.file.name.id, page.span.offset);
        if let Some(cached) = self.cache.page(key) {
            return Ok(Some(cached));
        }
        let _permit = self.reading.take(page.span.length as usize).await;
        let loaded = self.load_page(table, page).await;
        let loaded = self.unless_damaged(loaded, || table.damage_to(page))?.map(Rc::new);
        if let Some(loaded) = loaded.as_ref().filter(|loaded| is_worth_caching(loaded)) {
            self.cache.insert_page(key, loaded.clone());
            self.consider_repacking();
        }
        Ok(loaded)
    }

    pub(super) async fn load_page(&self, table: &Table, page: PageRef) -> Result<Page, Error> {
        let (name, span) = (table.file.name, page.span);
        self.files
            .load(name, span, |bytes| Page::decode(page.kind, name.id, span.offset, bytes))
            .await
    }
}

/// Small rows are better cached one by one. A block of pointers is an index of large rows.
fn is_worth_caching(page: &Page) -> bool {
    let Page::Block(block) = page else { return true };
    let mut sample = Entry::all_in(block).take(4);
    sample.any(|entry| matches!(entry, Entry::Pointer(..)))
}
