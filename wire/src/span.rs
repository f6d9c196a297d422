//! Places between keys, and the ranges of keys between two of them.

use std::cmp::Ordering;
use std::fmt;
use std::str::FromStr;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use rkyv::{Archive, Deserialize, Serialize};

use crate::{KeyRef, Token, Tokens, frame};

/// A place in the order of keys. As text it is a scan's cursor, which any node can go on from.
#[derive(Clone, Debug, Archive, Serialize, Deserialize)]
pub struct Cut {
    token: Token,
    /// If it is empty, the cut is after every key of the token.
    key: Vec<u8>,
    edge: Edge,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Archive, Serialize, Deserialize)]
enum Edge {
    Before,
    After,
    AfterPartition,
}

/// The keys between two cuts. Lists of spans are sorted, and do not overlap.
#[derive(Clone, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub struct Span {
    /// `None` is the start of the ring.
    pub after: Option<Cut>,
    pub until: Cut,
}

impl Cut {
    fn at(key: KeyRef<'_>, edge: Edge) -> Self {
        Self { token: key.token(), key: key.bytes().to_vec(), edge }
    }

    pub fn before_key(key: KeyRef<'_>) -> Self {
        Self::at(key, Edge::Before)
    }

    pub fn after_key(key: KeyRef<'_>) -> Self {
        Self::at(key, Edge::After)
    }

    pub fn after_partition(key: KeyRef<'_>) -> Self {
        Self::at(key, Edge::AfterPartition)
    }

    pub fn after_token(token: Token) -> Self {
        Self { token, key: Vec::new(), edge: Edge::After }
    }

    /// Where a walk stands once it has dealt with `key`.
    pub fn past(key: KeyRef<'_>, reverse: bool) -> Self {
        Self::at(key, if reverse { Edge::Before } else { Edge::After })
    }

    pub fn token(&self) -> Token {
        self.token
    }

    #[inline]
    pub fn key(&self) -> Option<KeyRef<'_>> {
        KeyRef::parse_prefix(&self.key).ok()
    }

    pub fn memory_bytes(&self) -> usize {
        self.key.len()
    }

    /// The lowest token that a later key can have.
    pub fn next_token(&self) -> Token {
        Token(self.token.0.saturating_add(self.key.is_empty().into()))
    }

    #[inline]
    pub fn is_before(&self, key: KeyRef<'_>) -> bool {
        let within_token =
            || order(self.key().map(|own| (own, self.edge)), Some((key, Edge::After)));
        self.token.cmp(&key.token()).then_with(within_token).is_lt()
    }
}

/// Of two places in one token, where `None` is its end.
#[inline]
fn order(a: Option<(KeyRef<'_>, Edge)>, b: Option<(KeyRef<'_>, Edge)>) -> Ordering {
    let (Some((a, a_edge)), Some((b, b_edge))) = (a, b) else {
        return a.is_none().cmp(&b.is_none());
    };
    (a.table(), a.partition()).cmp(&(b.table(), b.partition())).then_with(|| {
        match a_edge == Edge::AfterPartition || b_edge == Edge::AfterPartition {
            true => a_edge.cmp(&b_edge),
            false => (a.sort(), a_edge).cmp(&(b.sort(), b_edge)),
        }
    })
}

impl Ord for Cut {
    #[inline]
    fn cmp(&self, other: &Self) -> Ordering {
        self.token.cmp(&other.token).then_with(|| {
            order(self.key().map(|key| (key, self.edge)), other.key().map(|key| (key, other.edge)))
        })
    }
}

impl PartialOrd for Cut {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Cut {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Cut {}

impl fmt::Display for Cut {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&BASE64_URL_SAFE_NO_PAD.encode(frame::pack(&[], self, &[])))
    }
}

impl FromStr for Cut {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let cut = |bytes: Vec<u8>| frame::unpack(&bytes).ok().map(|(cut, _)| cut);
        let cut = BASE64_URL_SAFE_NO_PAD.decode(text).ok().and_then(cut);
        cut.ok_or("that is not a cursor; pass the one that the last page gave, unchanged")
    }
}

impl Span {
    /// All the rows of the key's partition.
    pub fn partition(first: KeyRef<'_>) -> Self {
        Self { after: Some(Cut::before_key(first)), until: Cut::after_partition(first) }
    }

    #[inline]
    pub fn contains(&self, key: KeyRef<'_>) -> bool {
        self.after.as_ref().is_none_or(|after| after.is_before(key)) && !self.until.is_before(key)
    }

    /// Those that its keys can have.
    pub fn tokens(&self) -> Tokens {
        Tokens {
            first: self.after.as_ref().map(Cut::next_token).unwrap_or_default(),
            last: self.until.token,
        }
    }

    pub fn overlap(&self, other: &Self) -> Option<Self> {
        let after = self.after.as_ref().max(other.after.as_ref());
        let until = (&self.until).min(&other.until);
        (after < Some(until)).then(|| Self { after: after.cloned(), until: until.clone() })
    }

    /// Leaves of `spans` what comes after `cut`.
    pub fn skip_to(spans: &mut Vec<Self>, cut: Cut) {
        spans.retain(|span| span.until > cut);
        if let Some(first) = spans.first_mut() {
            first.after = first.after.take().max(Some(cut));
        }
    }

    /// What a walk that stands at `cut` has left of it, if anything.
    pub fn rest(self, cut: Option<Cut>, reverse: bool) -> Option<Self> {
        let Self { after, until } = self;
        let rest = match cut {
            Some(cut) if reverse => Self { after, until: until.min(cut) },
            cut => Self { after: after.max(cut), until },
        };
        (rest.after.as_ref() < Some(&rest.until)).then_some(rest)
    }
}

impl From<Tokens> for Span {
    fn from(tokens: Tokens) -> Self {
        let before = tokens.first.0.checked_sub(1).map(Token);
        Self { after: before.map(Cut::after_token), until: Cut::after_token(tokens.last) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{TableId, encode_key};

    #[test]
    fn cuts_lie_where_their_names_say_and_survive_as_text() {
        let encoded =
            [(1, &b""[..]), (1, b"a"), (1, b"\xff\xff"), (2, b"")].map(|(table, sort)| {
                let mut key = Vec::new();
                encode_key(&mut key, TableId(table), b"p", sort).map(|()| key).unwrap()
            });
        let keys = encoded.each_ref().map(|key| KeyRef::parse_prefix(key).unwrap());
        let cuts = [
            (Cut::before_key(keys[0]), 0),
            (Cut::after_key(keys[0]), 1),
            (Cut::before_key(keys[2]), 2),
            (Cut::after_partition(keys[1]), 3),
            (Cut::after_token(keys[0].token()), 4),
        ];
        assert!(cuts.is_sorted_by(|a, b| a.0 < b.0));
        for (cut, keys_before) in cuts {
            assert_eq!(keys.partition_point(|&key| !cut.is_before(key)), keys_before);
            assert_eq!(cut.to_string().parse(), Ok(cut.clone()));
            assert!(cut.to_string()[1..].parse::<Cut>().is_err());
        }
    }
}
