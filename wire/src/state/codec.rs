//! The bytes of a state, and of a context. docs/disk-formats.md has the layout.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use bytes::{Buf, BufMut, Bytes};

use super::{Actor, Item, Prefix, Progress, State};
use crate::{KeyRef, Kind, Timestamp};

/// What a read has seen of one row. A write that passes it replaces exactly that.
#[derive(Clone, Debug, PartialEq, Eq, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct Context(Vec<u8>);

impl State {
    /// The size of siblings or members of these lengths, when one actor has written them all.
    pub fn bytes_for(lengths: impl Iterator<Item = usize>) -> usize {
        const ONE_ACTOR_BYTES: usize = 28;
        const ITEM_BYTES: usize = 24;
        ONE_ACTOR_BYTES + lengths.map(|length| ITEM_BYTES + length).sum::<usize>()
    }

    fn encode_clock(&self) -> Vec<u8> {
        let mut out = Vec::new();
        out.put_u32_le(self.clock.len() as u32);
        for (actor, Progress { seen, removed }) in &self.clock {
            [actor.incarnation, actor.serial, seen.count]
                .into_iter()
                .for_each(|it| out.put_u64_le(it));
            if self.kind == Kind::Counter {
                out.put_i128_le(seen.sum);
                out.put_u64_le(removed.count);
                out.put_i128_le(removed.sum);
            }
        }
        out
    }

    pub(super) fn encode(&self) -> Vec<u8> {
        let (mut out, actors) = (self.encode_clock(), Vec::from_iter(self.clock.keys()));
        for ((actor, count), Item { value, expiry }) in &self.items {
            out.put_u32_le(actors.binary_search(&actor).expect("its items have been seen") as u32);
            out.put_u64_le(*count);
            out.put_u64_le(expiry.unwrap_or_default().0);
            out.put_u32_le(value.len() as u32);
            out.put_slice(value);
        }
        out
    }

    pub(super) fn decode(kind: Kind, mut bytes: Bytes) -> Option<Self> {
        let (mut state, mut actors) = (Self::new(kind), Vec::new());
        for _ in 0..bytes.try_get_u32_le().ok()? {
            let actor = Actor {
                incarnation: bytes.try_get_u64_le().ok()?,
                serial: bytes.try_get_u64_le().ok()?,
            };
            let mut prefix = || {
                let count = bytes.try_get_u64_le().ok()?;
                Some(Prefix {
                    count,
                    sum: if kind == Kind::Counter { bytes.try_get_i128_le().ok()? } else { 0 },
                })
            };
            let seen = prefix()?;
            let removed = if kind == Kind::Counter { prefix()? } else { Prefix::default() };
            state.clock.insert(actor, Progress { seen, removed });
            actors.push(actor);
        }
        let mut items = Vec::new();
        while !bytes.is_empty() {
            let dot =
                (*actors.get(bytes.try_get_u32_le().ok()? as usize)?, bytes.try_get_u64_le().ok()?);
            let expiry = Some(Timestamp(bytes.try_get_u64_le().ok()?)).filter(|it| it.0 != 0);
            let length = bytes.try_get_u32_le().ok()? as usize;
            items.push((
                dot,
                Item { value: (length <= bytes.len()).then(|| bytes.split_to(length))?, expiry },
            ));
        }
        Some(Self { items: BTreeMap::from_iter(items), ..state })
    }

    pub fn context(&self, key: KeyRef<'_>) -> Context {
        let clock = self.encode_clock();
        Context([&checksum(key, &clock)[..], &clock].concat())
    }
}

/// It ties a context to its row.
fn checksum(key: KeyRef<'_>, clock: &[u8]) -> [u8; 4] {
    crc32c::crc32c_append(crc32c::crc32c(key.bytes()), clock).to_le_bytes()
}

impl Context {
    /// The state that was read, without its items.
    pub(super) fn open(&self, kind: Kind, key: KeyRef<'_>) -> Option<State> {
        let (_, clock) =
            self.0.split_first_chunk().filter(|(sum, clock)| **sum == checksum(key, clock))?;
        State::decode(kind, Bytes::copy_from_slice(clock))
    }

    pub fn size(&self) -> usize {
        self.0.len()
    }
}

impl fmt::Display for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // A leading letter keeps it from looking like a flag.
        write!(f, "c{}", BASE64_URL_SAFE_NO_PAD.encode(&self.0))
    }
}

impl FromStr for Context {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let bytes =
            text.strip_prefix('c').and_then(|text| BASE64_URL_SAFE_NO_PAD.decode(text).ok());
        bytes
            .map(Self)
            .ok_or("that is not a context; pass the one that a get of this row gave, unchanged")
    }
}

#[cfg(test)]
mod tests {
    use ringkv_sim_world::fuzz;

    use super::*;
    use crate::state::{Change, Update};
    use crate::{Conflicts, Row, RowFields};

    const ACTORS: [Actor; 2] =
        [Actor { incarnation: 1, serial: 0 }, Actor { incarnation: 2, serial: 0 }];

    fn request() -> Row {
        RowFields { key: b"k", value: b"value", ..RowFields::default() }.encode().unwrap()
    }

    /// For each kind of table, an update and the state after both actors have applied it.
    fn examples() -> [(Conflicts, Update, State); 3] {
        let members = Change::Members { add: vec![b"a".into()], remove: vec![b"b".into()] };
        let changes = [
            (Conflicts::Siblings, Change::Row),
            (Conflicts::Counter, Change::Increment(i64::MAX)),
            (Conflicts::Set, members),
        ];
        changes.map(|(conflicts, change)| {
            let (update, mut state) =
                (Update { change, context: None }, State::new(conflicts.kind()));
            ACTORS.into_iter().for_each(|actor| state.apply(&update, request().view(), actor));
            (conflicts, update, state)
        })
    }

    #[test]
    fn any_state_is_refused_or_can_be_merged_updated_and_stored() {
        let row = request();
        for (_, update, valid) in examples() {
            fuzz(&valid.encode(), |bytes| {
                let bytes = Bytes::copy_from_slice(bytes);
                let Some(mut state) = State::decode(valid.kind, bytes) else { return false };
                state.merge(valid.clone());
                state.apply(&update, row.view(), ACTORS[0]);
                let stored = state.to_row(row.view().key(), Timestamp(1));
                assert!(crate::json::from_row(&stored)["context"].is_string());
                assert_eq!(State::of(&stored), Some(state));
                true
            });
        }
    }

    #[test]
    fn an_actor_at_the_end_of_its_numbers_does_not_overflow() {
        for (_, update, mut state) in examples() {
            let seen = Prefix { count: u64::MAX, sum: i128::MAX };
            state.clock.insert(ACTORS[0], Progress { seen, ..Progress::default() });
            state.apply(&update, request().view(), ACTORS[0]);
            assert!(state.has_seen((ACTORS[0], u64::MAX)));
        }
    }

    #[test]
    fn any_context_is_refused_or_brings_no_actor_into_the_row() {
        let row = request();
        let key = row.view().key();
        for (conflicts, update, valid) in examples() {
            fuzz(&valid.encode_clock(), |clock| {
                let context = Context([&checksum(key, clock)[..], clock].concat());
                assert_eq!(context.to_string().parse::<Context>().as_ref(), Ok(&context));
                let mut state = valid.clone();
                state.remove(context.open(valid.kind, key).as_ref());
                let update = Update { context: Some(context), ..update.clone() };
                state.apply(&update, row.view(), ACTORS[0]);
                assert!(state.clock.keys().eq(&ACTORS));
                update.vet(row.view(), conflicts).is_ok()
            });
            fuzz(valid.context(key).to_string().as_bytes(), |text| {
                let context = String::from_utf8_lossy(text).parse::<Context>().ok();
                let read = context.and_then(|context| context.open(valid.kind, key));
                read.inspect(|read| assert_eq!(read.clock, valid.clock)).is_some()
            });
        }
    }
}
