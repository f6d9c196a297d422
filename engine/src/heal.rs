//! Getting rid of damage, for a shard whose rows can be had from elsewhere:
//!
//! 1. Rewrite the damaged files without their bad parts, so that only records of loss are left.
//! 2. The caller writes again what other replicas hold of the lost tokens.
//! 3. Drop those records, unless more damage has come to light since step 1.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::rc::Rc;

use ringkv_wire::{TableId, Tokens};

use crate::damage::Damage;
use crate::files::FileName;
use crate::shard::Shard;
use crate::table::Table;
use crate::version::Version;
use crate::{Error, Host};

pub(crate) struct Healing {
    /// A record may cover several files and names only one.
    damaged_files: RefCell<BTreeSet<FileName>>,
    /// How often damage has been met.
    sightings: Cell<u64>,
    /// That count when damage was last isolated.
    isolated: Cell<Option<u64>>,
    /// Whether damaged files are to be rewritten. Until then an operator may yet put them right.
    is_salvaging: Cell<bool>,
}

/// What a shard had lost at one moment.
#[derive(Clone, Debug)]
pub struct Losses {
    pub tokens: Vec<Tokens>,
    sightings: u64,
}

impl Healing {
    pub(crate) fn new(version: &Version) -> Self {
        let files: BTreeSet<_> = version.damage.iter().map(|damage| damage.file).collect();
        Self {
            damaged_files: files.into(),
            sightings: 0.into(),
            isolated: None.into(),
            is_salvaging: false.into(),
        }
    }

    pub(crate) fn note(&self, file: FileName) {
        self.damaged_files.borrow_mut().insert(file);
        self.sightings.set(self.sightings.get() + 1);
    }
}

impl<E: Host> Shard<E> {
    /// A table that compaction should rewrite now.
    pub(crate) fn table_to_salvage(&self) -> Option<Rc<Table>> {
        let files = self.healing.is_salvaging.get().then(|| self.healing.damaged_files.borrow())?;
        self.version.borrow().tables().find(|table| files.contains(&table.file.name)).cloned()
    }

    /// The sorted ids of the value files that the collector should empty now.
    pub(crate) fn values_to_salvage(&self) -> Vec<u64> {
        let (version, files) = (self.version.borrow(), self.healing.damaged_files.borrow());
        let ids = files.iter().take_while(|_| self.healing.is_salvaging.get()).map(|file| file.id);
        ids.filter(|id| version.values.contains_key(id)).collect()
    }

    /// The tokens of which rows may be lost, in any table or in one that `concerns` picks.
    pub(crate) fn lost_tokens(&self, concerns: impl Fn(TableId) -> bool) -> Vec<Tokens> {
        let version = self.version.borrow();
        let lost = version.damage.iter().filter(|damage| damage.lost_up_to.is_some());
        let lost = lost.filter(|damage| damage.table.is_none_or(&concerns));
        self.home.tokens().within(&Vec::from_iter(lost.map(|damage| damage.tokens)))
    }

    pub(crate) async fn isolate_damage(&self) -> Result<Losses, Error> {
        let sightings = self.healing.sightings.get();
        if self.healing.isolated.get() == Some(sightings) {
            return Ok(Losses { tokens: self.lost_tokens(|_| false), sightings });
        }
        if self.version.borrow().damage.iter().any(|damage| damage.table.is_none()) {
            // A damaged log would be found again at each start.
            self.demand(&self.chores.flush).await?;
            self.salvage().await?;
        }
        let sightings = self.healing.sightings.get();
        // The cache may hold versions that the tables have lost, and reads may be about to add some.
        self.freezes.set(self.freezes.get() + 1);
        let tokens = self.lost_tokens(|_| false);
        for () in self.cache.forget_rows().take_while(|()| !tokens.is_empty()) {
            self.pace().await?;
        }
        self.healing.isolated.set(Some(sightings));
        Ok(Losses { tokens, sightings })
    }

    async fn salvage(&self) -> Result<(), Error> {
        self.healing.is_salvaging.set(true);
        self.notify();
        let is_done = || self.table_to_salvage().is_none() && self.values_to_salvage().is_empty();
        let failure = || self.chores.compaction.failure().or(self.chores.collection.failure());
        let waited = self.wait_until(|| is_done() || failure().is_some()).await;
        let result = if is_done() { Ok(()) } else { waited.and(failure().map_or(Ok(()), Err)) };
        self.healing.is_salvaging.set(false);
        result
    }

    pub(crate) async fn mark_healed(
        &self,
        losses: &Losses,
        except_tokens: &[Tokens],
        except_tables: &[(TableId, Tokens)],
    ) -> Result<(), Error> {
        if losses.tokens.is_empty() || losses.sightings != self.healing.sightings.get() {
            return Ok(());
        }
        self.edit(|version| {
            for damage in std::mem::take(&mut version.damage) {
                if damage.table.is_some() {
                    damage.add_to(&mut version.damage);
                    continue;
                }
                for tokens in damage.tokens.within(except_tokens) {
                    Damage { tokens, ..damage }.add_to(&mut version.damage);
                }
                for &(table, tokens) in except_tables {
                    let Some(tokens) = tokens.overlap(damage.tokens) else { continue };
                    let rest = Damage { table: Some(table), tokens, ..damage };
                    if !version.damage.contains(&rest) {
                        rest.add_to(&mut version.damage);
                    }
                }
            }
        });
        self.demand(&self.chores.manifest).await
    }
}
