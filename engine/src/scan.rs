//! Walks all rows in key order, past the cache and without reading large values.
//!
//! The memtables are read a few rows at a time, each time just before the tables. So a row that a
//! flush moves meanwhile is seen in one or the other.

use std::cmp::Ordering;
use std::ops::ControlFlow;
use std::rc::Rc;

use ringkv_wire::{Cut, Digest, KeyRef, Row, Span, Timestamp, Tokens};

use crate::memtable::Memtable;
use crate::merge::Merge;
use crate::shard::Shard;
use crate::table::{Entry, Start};
use crate::{Error, Host};

const RECENT_ROWS_MAX: usize = 128;

/// The winning version of a row.
#[derive(Clone, Copy, Debug)]
pub struct Scanned<'a> {
    pub key: KeyRef<'a>,
    pub digest: Digest,
    pub row_bytes: usize,
    pub dead_since: Option<Timestamp>,
    pub has_terms: bool,
}

impl<'a> From<Entry<'a>> for Scanned<'a> {
    #[inline]
    fn from(entry: Entry<'a>) -> Self {
        let (row_bytes, dead_since) = (entry.row_bytes(), entry.dead_since());
        Self {
            key: entry.key(),
            digest: entry.digest(),
            row_bytes,
            dead_since,
            has_terms: entry.has_terms(),
        }
    }
}

impl<E: Host> Shard<E> {
    pub(crate) async fn scan(
        &self,
        mut start: Start,
        mut visit: impl AsyncFnMut(Scanned<'_>) -> ControlFlow<()>,
    ) -> Result<(), Error> {
        self.order_memtables().await?;
        let mut stored = None;
        loop {
            let rest = Span::from(Tokens { first: start.token, ..Tokens::ALL })
                .rest(start.after().map(Cut::after_key), false);
            let recent =
                rest.map_or(Vec::new(), |rest| self.recent_rows(&rest, false, RECENT_ROWS_MAX));
            let version = self.version();
            stored.take_if(|(opened_on, _, _)| !Rc::ptr_eq(opened_on, &version));
            let (_, merge, has_entry) = match &mut stored {
                Some(open) => open,
                stale => {
                    let mut merge = Merge::open(self, |_| true, start.clone()).await?;
                    let has_entry = merge.advance().await?;
                    stale.insert((version, merge, has_entry))
                }
            };

            let mut rows = recent.iter().map(Row::view).peekable();
            while rows.peek().is_some() || *has_entry && recent.len() < RECENT_ROWS_MAX {
                let order = match rows.peek() {
                    Some(row) if *has_entry => row.key().cmp(&merge.entry().key()),
                    Some(_) => Ordering::Less,
                    None => Ordering::Greater,
                };
                let tied;
                let winner = match rows.next_if(|_| order.is_le()).map(Entry::Row) {
                    None => merge.entry(),
                    Some(row) if order.is_lt() => row,
                    Some(Entry::Row(row)) if let Some(stored) = merge.entry().state() => {
                        tied = Some(row.to_row().merge(stored.to_row()));
                        tied.as_ref().map_or(merge.entry(), |merged| Entry::Row(merged.view()))
                    }
                    Some(row) => match row.timestamp().cmp(&merge.entry().timestamp()) {
                        Ordering::Less => merge.entry(),
                        Ordering::Equal if row.digest() != merge.entry().digest() => {
                            tied = Box::pin(self.get_surviving(row.key())).await?;
                            tied.as_ref().map_or(row, |tied| Entry::Row(tied.view()))
                        }
                        _ => row,
                    },
                };
                if visit(winner.into()).await.is_break() {
                    return Ok(());
                }
                match order {
                    Ordering::Less => self.pace().await?,
                    _ => *has_entry = merge.advance().await?,
                }
            }
            match recent.get(RECENT_ROWS_MAX - 1) {
                Some(last) => start.after = last.view().key().bytes().to_vec(),
                None => return Ok(()),
            }
        }
    }

    fn each_memtable(&self, mut look: impl FnMut(&Memtable)) {
        look(&self.active.borrow());
        self.frozen.borrow().iter().for_each(|frozen| look(&frozen.rows));
    }

    /// Orders the keys that the memtables hold now, however many more arrive meanwhile.
    pub(crate) async fn order_memtables(&self) -> Result<(), Error> {
        let mut steps = 0;
        self.each_memtable(|memtable| steps = steps.max(memtable.order.borrow().steps_behind()));
        for _ in 0..steps {
            self.each_memtable(|memtable| memtable.order.borrow_mut().catch_up_a_step());
            self.pace().await?;
        }
        Ok(())
    }

    /// The first `count` rows that the memtables have in `span`, from either end.
    pub(crate) fn recent_rows(&self, span: &Span, reverse: bool, count: usize) -> Vec<Row> {
        let mut rows = Vec::new();
        self.each_memtable(|memtable| {
            let order = memtable.order.borrow();
            let mut keys = order.keys_in(span);
            let keys = std::iter::from_fn(|| if reverse { keys.next_back() } else { keys.next() });
            rows.extend(
                keys.take(count).filter_map(|key| self.in_memtables(self.cache.hashed(key))),
            );
        });
        rows.sort_by(|a, b| a.view().key().order(b.view().key(), reverse));
        rows.dedup_by(|a, b| a.view().key() == b.view().key());
        rows.truncate(count);
        rows
    }
}
