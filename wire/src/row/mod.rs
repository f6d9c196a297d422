//! A row, encoded once by its writer. The same bytes go into frames, the log and SSTables.
//!
//! After the key, little-endian: timestamp (8), expiry (8, zero for never), kind (1), length of
//! the terms (4), the terms, and the value up to the end. Whatever holds a row records its length.

mod batch;
mod key;
#[cfg(test)]
mod tests;

use std::borrow::Cow;

use bytes::Bytes;

pub use self::batch::{decode_rows, encode_rows};
pub use self::key::{KeyRef, encode_key, key_at, set_table};
use crate::limits::{
    BATCH_BYTES_MAX, BATCH_ROWS_MAX, KEY_BYTES_MAX, SORT_BYTES_MAX, TERM_BYTES_MAX, TERMS_MAX,
    VALUE_BYTES_MAX,
};
use crate::state::State;
use crate::{TableId, Timestamp};

const EXPIRY_AT: usize = 8;
const KIND_AT: usize = 16;
const TERMS_LENGTH_AT: usize = 17;
const VERSION_BYTES: usize = 21;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RowError {
    #[error("the key is empty; a key needs at least one byte")]
    EmptyKey,
    #[error("the key is {0} bytes and the limit is {KEY_BYTES_MAX}; shorten it or use its hash")]
    KeyTooLarge(usize),
    #[error("the sort key is {0} bytes and the limit is {SORT_BYTES_MAX}; shorten it")]
    SortTooLarge(usize),
    #[error(
        "the value is too large: the limit is {VALUE_BYTES_MAX} bytes (4 MiB); split it into chunks or store a reference to it"
    )]
    ValueTooLarge,
    #[error("a row has at most {TERMS_MAX} index terms of at most {TERM_BYTES_MAX} bytes each")]
    TermsTooLarge,
    #[error("an index term needs a name, as in NAME=TERM")]
    UnnamedTerm,
    #[error("the batch is empty; it needs at least one row")]
    EmptyBatch,
    #[error(
        "a batch has at most {BATCH_ROWS_MAX} rows and {BATCH_BYTES_MAX} bytes (16 MiB); split it"
    )]
    BatchSize,
    #[error("malformed row: {0}")]
    Malformed(&'static str),
}

/// What a row says about its key, and with that which merge rule applies.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    rkyv::Archive,
    rkyv::Serialize,
    rkyv::Deserialize,
)]
pub enum Kind {
    #[default]
    Value = 0,
    Tombstone = 1,
    /// The value is a [`State`], as it is for the next two.
    Siblings = 2,
    Counter = 3,
    Set = 4,
    /// The value is rows of this partition, which are stored in its place.
    Batch = 5,
}

impl Kind {
    const ALL: [Self; 6] =
        [Self::Value, Self::Tombstone, Self::Siblings, Self::Counter, Self::Set, Self::Batch];

    /// Whether its versions are combined, where otherwise one wins.
    #[inline]
    pub fn is_state(self) -> bool {
        matches!(self, Self::Siblings | Self::Counter | Self::Set)
    }
}

/// The parts of a row, before encoding.
#[derive(Clone, Copy, Debug, Default)]
pub struct RowFields<'a> {
    pub table: TableId,
    pub key: &'a [u8],
    pub sort: &'a [u8],
    pub timestamp: Timestamp,
    pub expiry: Option<Timestamp>,
    pub kind: Kind,
    /// Pairs of index name and term.
    pub terms: &'a [(&'a [u8], &'a [u8])],
    pub value: &'a [u8],
}

/// An encoded row whose structure has been checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RowRef<'a>(&'a [u8]);

/// An owned [`RowRef`], cheap to clone.
#[derive(Clone, Debug, Eq)]
pub struct Row(Bytes);

impl PartialEq for Row {
    /// A row is mostly compared with a clone of itself, which need not be read.
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq::<[u8]>(&*self.0, &*other.0) || self.0 == other.0
    }
}

/// Tells two versions of one row apart without their contents.
#[derive(Clone, Copy, Debug, PartialEq, Eq, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct Digest {
    pub timestamp: Timestamp,
    /// XXH3-64 of the whole encoded row.
    pub hash: u64,
}

#[inline]
fn field<const BYTES: usize>(bytes: &[u8], at: usize) -> [u8; BYTES] {
    *bytes[at..].first_chunk().expect("the length was checked when parsing")
}

impl RowFields<'_> {
    pub fn encode(&self) -> Result<Row, RowError> {
        if self.kind == Kind::Value && self.value.len() > VALUE_BYTES_MAX {
            return Err(RowError::ValueTooLarge);
        }
        let term_parts = || self.terms.iter().flat_map(|&(name, term)| [name, term]);
        if self.terms.len() > TERMS_MAX || term_parts().any(|part| part.len() > TERM_BYTES_MAX) {
            return Err(RowError::TermsTooLarge);
        }
        let terms_bytes: usize = term_parts().map(|part| 2 + part.len()).sum();
        let key_bytes = key::HEADER_BYTES + self.key.len() + self.sort.len();

        let mut out =
            Vec::with_capacity(key_bytes + VERSION_BYTES + terms_bytes + self.value.len());
        encode_key(&mut out, self.table, self.key, self.sort)?;
        out.extend_from_slice(&self.timestamp.0.to_le_bytes());
        out.extend_from_slice(&self.expiry.map_or(0, |expiry| expiry.0.max(1)).to_le_bytes());
        out.push(self.kind as u8);
        out.extend_from_slice(&(terms_bytes as u32).to_le_bytes());
        for part in term_parts() {
            out.extend_from_slice(&(part.len() as u16).to_le_bytes());
            out.extend_from_slice(part);
        }
        out.extend_from_slice(self.value);
        Row::parse(out.into())
    }
}

/// Takes one length-prefixed name or term off the front of `bytes`.
fn take_term_part<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let (length, rest) = bytes.split_first_chunk()?;
    let (part, rest) = rest.split_at_checked(u16::from_le_bytes(*length).into())?;
    *bytes = rest;
    Some(part)
}

fn check_terms(mut bytes: &[u8]) -> Result<(), RowError> {
    let mut count = 0;
    while !bytes.is_empty() {
        count += 1;
        for is_name in [true, false] {
            let part = take_term_part(&mut bytes).ok_or(RowError::Malformed("broken terms"))?;
            if count > TERMS_MAX || part.len() > TERM_BYTES_MAX {
                return Err(RowError::TermsTooLarge);
            } else if is_name && part.is_empty() {
                return Err(RowError::UnnamedTerm);
            }
        }
    }
    Ok(())
}

impl<'a> RowRef<'a> {
    /// Checks that `bytes` are exactly one row.
    #[inline]
    pub fn parse(bytes: &'a [u8]) -> Result<Self, RowError> {
        let row = Self::parse_alone(bytes)?;
        match row.kind() {
            Kind::Value | Kind::Tombstone => Ok(row),
            Kind::Batch => row.check_batch(),
            // A merge encodes a state anew, which must not move it to another token.
            _ => row.key().verify_token().map(|()| row),
        }
    }

    /// Leaves the rows inside a batch unchecked.
    #[inline]
    fn parse_alone(bytes: &'a [u8]) -> Result<Self, RowError> {
        const CUT_SHORT: RowError = RowError::Malformed("cut short");
        let after_key = &bytes[KeyRef::parse_prefix(bytes)?.bytes().len()..];
        let (version, rest) = after_key.split_at_checked(VERSION_BYTES).ok_or(CUT_SHORT)?;
        let terms_bytes = u32::from_le_bytes(field(version, TERMS_LENGTH_AT));
        let (terms, value) = rest.split_at_checked(terms_bytes as usize).ok_or(CUT_SHORT)?;
        check_terms(terms)?;
        match version[KIND_AT] {
            0 if value.len() > VALUE_BYTES_MAX => Err(RowError::ValueTooLarge),
            0 | 2..=5 => Ok(Self(bytes)),
            1 if rest.is_empty() => Ok(Self(bytes)),
            1 => Err(RowError::Malformed("a tombstone with contents")),
            _ => Err(RowError::Malformed("unknown kind")),
        }
    }

    #[inline]
    pub fn bytes(self) -> &'a [u8] {
        self.0
    }

    #[inline]
    pub fn key(self) -> KeyRef<'a> {
        KeyRef(&self.0[..KeyRef::encoded_length(self.0)])
    }

    #[inline]
    fn after_key(self) -> &'a [u8] {
        &self.0[KeyRef::encoded_length(self.0)..]
    }

    #[inline]
    fn terms_and_value(self) -> (&'a [u8], &'a [u8]) {
        let (version, rest) = self.after_key().split_at(VERSION_BYTES);
        rest.split_at(u32::from_le_bytes(field(version, TERMS_LENGTH_AT)) as usize)
    }

    #[inline]
    pub fn timestamp(self) -> Timestamp {
        Timestamp(u64::from_le_bytes(field(self.after_key(), 0)))
    }

    #[inline]
    pub fn expiry(self) -> Option<Timestamp> {
        let micros = u64::from_le_bytes(field(self.after_key(), EXPIRY_AT));
        (micros != 0).then_some(Timestamp(micros))
    }

    #[inline]
    pub fn kind(self) -> Kind {
        Kind::ALL[usize::from(self.after_key()[KIND_AT])]
    }

    #[inline]
    pub fn has_terms(self) -> bool {
        !self.terms_and_value().0.is_empty()
    }

    pub fn terms(self) -> impl Iterator<Item = (&'a [u8], &'a [u8])> {
        let mut bytes = self.terms_and_value().0;
        std::iter::from_fn(move || Some((take_term_part(&mut bytes)?, take_term_part(&mut bytes)?)))
    }

    #[inline]
    pub fn value(self) -> &'a [u8] {
        self.terms_and_value().1
    }

    /// Whether a reader sees it.
    #[inline]
    pub fn is_live(self, now: Timestamp) -> bool {
        self.kind() != Kind::Tombstone && self.expiry().is_none_or(|expiry| now < expiry)
    }

    /// From when on it only hides older versions, if ever.
    #[inline]
    pub fn dead_since(self) -> Option<Timestamp> {
        match self.kind() {
            Kind::Tombstone => Some(self.timestamp()),
            _ => self.expiry().map(|expiry| expiry.max(self.timestamp())),
        }
    }

    /// No version with a timestamp below this can change what a merge with this one gives.
    #[inline]
    pub fn hides_below(self) -> Timestamp {
        if self.kind().is_state() { Timestamp(0) } else { self.timestamp() }
    }

    pub fn digest(self) -> Digest {
        Digest { timestamp: self.timestamp(), hash: xxhash_rust::xxh3::xxh3_64(self.0) }
    }

    /// Last write wins, as a total order over the versions of one key: the higher timestamp, then
    /// a tombstone over a value, then the greater bytes.
    #[inline]
    pub fn wins_over(self, other: RowRef<'_>) -> bool {
        (self.timestamp(), self.kind(), self.0) > (other.timestamp(), other.kind(), other.0)
    }

    /// It shares the memory of `whole`, in which it must lie.
    #[inline]
    pub fn to_part_of(self, whole: &Bytes) -> Row {
        Row(whole.slice_ref(self.0))
    }

    pub fn to_row(self) -> Row {
        Row(Bytes::copy_from_slice(self.0))
    }
}

impl Row {
    /// The delete of `key`, which wins over every value up to `timestamp`.
    pub fn tombstone(key: KeyRef<'_>, timestamp: Timestamp) -> Self {
        let (table, sort, kind) = (key.table(), key.sort(), Kind::Tombstone);
        let fields = RowFields { table, sort, timestamp, kind, ..RowFields::default() };
        RowFields { key: key.partition(), ..fields }.encode().expect("the key was checked")
    }

    #[inline]
    pub fn parse(bytes: Bytes) -> Result<Self, RowError> {
        RowRef::parse(&bytes)?;
        Ok(Self(bytes))
    }

    #[inline]
    pub fn view(&self) -> RowRef<'_> {
        RowRef(&self.0)
    }

    /// The value, sharing the row's memory.
    pub fn into_value(self) -> Bytes {
        self.0.slice_ref(self.view().value())
    }

    pub fn into_bytes(self) -> Bytes {
        self.0
    }

    /// Becomes a copy of `row`, in the same memory if that is as long and is not shared.
    #[inline]
    pub fn assign(&mut self, row: RowRef<'_>) {
        self.0 = match std::mem::take(&mut self.0).try_into_mut() {
            Ok(mut bytes) if bytes.len() == row.0.len() => {
                bytes.copy_from_slice(row.0);
                bytes.freeze()
            }
            _ => Bytes::copy_from_slice(row.0),
        };
    }

    /// The same row under another timestamp and expiry.
    pub fn restamped(self, timestamp: Timestamp, expiry: Option<Timestamp>) -> Self {
        let mut bytes = Vec::from(self.0);
        set_times(&mut bytes, timestamp, expiry);
        Self(bytes.into())
    }

    pub fn in_table(self, table: TableId) -> Self {
        let mut bytes = Vec::from(self.0);
        set_table(&mut bytes, table);
        Self(bytes.into())
    }

    /// Combines two versions of one key. It is commutative, associative and idempotent.
    #[inline]
    pub fn merge(self, other: Self) -> Self {
        Self::merge_lent(Cow::Owned(self), Cow::Owned(other)).into_owned()
    }

    /// As [`Row::merge`]. A version that simply wins is not cloned.
    #[inline]
    pub fn merge_lent<'a>(one: Cow<'a, Self>, other: Cow<'a, Self>) -> Cow<'a, Self> {
        if one.view().kind().is_state()
            && one != other
            && let Some(merged) = State::merge_rows(&one, &other)
        {
            return Cow::Owned(merged);
        }
        if other.view().wins_over(one.view()) { other } else { one }
    }

    /// Moves it to new memory, unless clones hold on to the old.
    pub fn reallocate(&mut self) {
        if self.0.is_unique() {
            self.0 = Bytes::copy_from_slice(&self.0);
        }
    }
}

fn set_times(row: &mut [u8], timestamp: Timestamp, expiry: Option<Timestamp>) {
    let at = KeyRef::encoded_length(row);
    let times = [timestamp.0, expiry.map_or(0, |expiry| expiry.0.max(1))].map(u64::to_le_bytes);
    row[at..at + KIND_AT].copy_from_slice(times.as_flattened());
}
