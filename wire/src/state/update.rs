//! What clients do to a state. One replica applies it, and the others get the result.

use std::collections::BTreeSet;

use bytes::Bytes;
use rkyv::{Archive, Deserialize, Serialize};

use super::{Actor, Context, Item, State};
use crate::{Conflicts, KeyRef, Kind, Row, RowRef, Timestamp};

/// It goes with a row, which gives its key and time.
#[derive(Clone, Debug, Default, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub struct Update {
    pub change: Change,
    /// Limits what is removed. Without one, a put removes nothing and the others what a read finds.
    pub context: Option<Context>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub enum Change {
    /// A put of the row's value, or a delete if it is a tombstone.
    #[default]
    Row,
    Increment(i64),
    /// A member that is in both lists stays.
    Members {
        add: Vec<Vec<u8>>,
        remove: Vec<Vec<u8>>,
    },
}

impl Update {
    /// The kind of state that it acts on in such a table. The error is for users.
    pub fn vet(&self, row: RowRef<'_>, conflicts: Conflicts) -> Result<Kind, String> {
        let is_delete = self.change == Change::Row && row.kind() == Kind::Tombstone;
        let kind = conflicts.kind();
        let (fits, takes) = match (conflicts, &self.change) {
            (Conflicts::Lww, _) => (false, "put and delete, with no context"),
            (Conflicts::Siblings, change) => {
                (is_delete || *change == Change::Row && row.kind() == Kind::Value, "put and delete")
            }
            (Conflicts::Counter, change) => {
                (is_delete || matches!(change, Change::Increment(_)), "incr and delete")
            }
            (Conflicts::Set, change) => (
                is_delete || matches!(change, Change::Members { .. }),
                "set add, set remove and delete",
            ),
        };
        if !fits {
            Err(format!(
                "this is a {conflicts} table, which takes {takes}; see `ringkv table create --conflicts`"
            ))
        } else if row.has_terms() {
            conflicts.require_indexes().map(|()| kind)
        } else if row.expiry().is_some() && kind != Kind::Siblings {
            Err(format!("a {conflicts} table takes no TTL"))
        } else if self
            .context
            .as_ref()
            .is_some_and(|context| context.open(kind, row.key()).is_none())
        {
            Err("the context is not of this row; pass the one that a get of it gave, unchanged"
                .into())
        } else {
            Ok(kind)
        }
    }

    /// Whether the replicas must be read first, since the one that applies it may be behind.
    pub fn removes(&self, row: RowRef<'_>) -> bool {
        match &self.change {
            Change::Row => self.context.is_some() || row.kind() == Kind::Tombstone,
            Change::Increment(_) => false,
            Change::Members { remove, .. } => !remove.is_empty(),
        }
    }

    /// Whether `held` has seen all that the context has. If not, the update would leave some of it.
    pub fn is_covered_by(&self, held: Option<&Row>, kind: Kind, key: KeyRef<'_>) -> bool {
        let Some(read) = self.context.as_ref().and_then(|it| it.open(kind, key)) else {
            return true;
        };
        let held = held.and_then(State::of).unwrap_or(State::new(kind));
        read.clock.iter().all(|(&actor, progress)| held.has_seen((actor, progress.seen.count)))
    }

    pub fn size(&self) -> usize {
        let members = match &self.change {
            Change::Members { add, remove } => {
                add.iter().chain(remove).map(|it| it.len() + 24).sum()
            }
            _ => 0,
        };
        members + self.context.as_ref().map_or(0, Context::size)
    }
}

impl State {
    /// A context only picks among what this state has seen. Were its clock taken in, an old one
    /// could set back an actor that a purge has forgotten, whose next update would then be lost.
    pub fn apply(&mut self, update: &Update, row: RowRef<'_>, actor: Actor) {
        let context =
            update.context.as_ref().and_then(|context| context.open(self.kind, row.key()));
        let was_read = |dot| context.as_ref().is_none_or(|context| context.has_seen(dot));
        self.drop_expired(row.timestamp());
        match &update.change {
            Change::Row if row.kind() == Kind::Tombstone => self.remove(context.as_ref()),
            Change::Row => {
                self.items.retain(|&dot, _| context.is_none() || !was_read(dot));
                self.add(actor, row.value(), row.expiry());
            }
            &Change::Increment(delta) => {
                let seen = &mut self.clock.entry(actor).or_default().seen;
                seen.count = seen.count.saturating_add(1);
                seen.sum = seen.sum.wrapping_add(delta.into());
            }
            Change::Members { add, remove } => {
                let [add, remove] =
                    [add, remove].map(|list| BTreeSet::from_iter(list.iter().map(Vec::as_slice)));
                self.items.retain(|&dot, Item { value, .. }| {
                    !(add.contains(&value[..]) || remove.contains(&value[..]) && was_read(dot))
                });
                add.into_iter().for_each(|member| self.add(actor, member, None));
            }
        }
    }

    /// Takes away what `read` has seen, or else everything.
    pub fn remove(&mut self, read: Option<&Self>) {
        self.items.retain(|&dot, _| read.is_some_and(|read| !read.has_seen(dot)));
        for (actor, own) in self.clock.iter_mut().filter(|_| self.kind == Kind::Counter) {
            let theirs = read.map(|read| read.clock.get(actor).copied().unwrap_or_default().seen);
            own.removed = own.removed.max(theirs.map_or(own.seen, |theirs| theirs.min(own.seen)));
        }
    }

    fn add(&mut self, actor: Actor, value: &[u8], expiry: Option<Timestamp>) {
        let count = &mut self.clock.entry(actor).or_default().seen.count;
        *count = count.saturating_add(1);
        self.items.insert((actor, *count), Item { value: Bytes::copy_from_slice(value), expiry });
    }
}
