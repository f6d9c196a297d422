//! Sorted, immutable files of entries.
//!
//! A table is a series of sections and then a summary, which indexes the sections. A section is a
//! series of blocks, their index, and a filter of their keys. Each of these is a checksummed page
//! that is read and cached on its own, so an open table costs no memory.

mod cursor;
mod entry;
mod index;
mod lookup;
mod page;
#[cfg(test)]
mod tests;
mod walk;
mod writer;

use std::rc::Rc;

use ringkv_wire::{KeyRef, Timestamp, Tokens};

pub(crate) use self::cursor::{Cursor, Start};
pub(crate) use self::entry::Entry;
pub(crate) use self::lookup::Found;
pub(crate) use self::page::{Page, PageKind};
pub(crate) use self::walk::Walk;
pub(crate) use self::writer::RunWriter;
use crate::codec::Span;
use crate::damage::Damage;
use crate::files::StoredFile;

/// What the manifest says of a table.
#[derive(Clone)]
pub(crate) struct Table {
    pub file: Rc<StoredFile>,
    pub summary: Span,
    /// Entries outside this range are ignored: compaction has moved them or another shard has them.
    pub tokens: Tokens,
    pub highest: Timestamp,
    pub entries: u32,
    pub last_key: Box<[u8]>,
}

/// A page of a table, and the tokens that depend on it.
#[derive(Clone, Copy)]
struct PageRef {
    kind: PageKind,
    span: Span,
    tokens: Tokens,
}

impl Table {
    pub(crate) fn last_key(&self) -> KeyRef<'_> {
        KeyRef::parse_prefix(&self.last_key).expect("it was a key when it was stored here")
    }

    /// Whether all of its entries sort before `key`.
    #[inline]
    pub(crate) fn is_before(&self, key: KeyRef<'_>) -> bool {
        self.tokens.last.cmp(&key.token()).then_with(|| self.last_key().cmp(&key)).is_lt()
    }

    fn summary_page(&self) -> PageRef {
        PageRef { kind: PageKind::Summary, span: self.summary, tokens: self.tokens }
    }

    /// The loss of the whole table.
    pub(crate) fn lost(&self) -> Damage {
        self.damage_to(self.summary_page())
    }

    fn damage_to(&self, page: PageRef) -> Damage {
        Damage {
            file: self.file.name,
            offset: page.span.offset.into(),
            tokens: page.tokens,
            lost_up_to: (page.kind != PageKind::Filter).then_some(self.highest),
            table: None,
        }
    }
}
