//! Index entries, which are ordinary rows of a hidden table.
//!
//! An entry's partition is a hash of the index's name and the term, and then one of 16 buckets, so
//! that a hot term spreads over cores. Its sort key names the row, and its timestamp is the row's.

use ringkv_wire::{KeyRef, Row, RowError, RowFields, RowRef, Span, TableId, encode_key};
use xxhash_rust::xxh3::{xxh3_64, xxh3_128, xxh3_128_with_seed};

pub(crate) const BUCKETS: u8 = 16;
/// A row's name that is longer goes in the value, and the sort key ends with its hash.
const NAME_BYTES_MAX: usize = 1024;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct TermHash([u8; 16]);

impl TermHash {
    pub(crate) fn of(name: &[u8], term: &[u8]) -> Self {
        Self(xxh3_128_with_seed(term, xxh3_64(name)).to_le_bytes())
    }

    fn partition(self, bucket: u8) -> Vec<u8> {
        [&self.0[..], &[bucket]].concat()
    }

    pub(crate) fn span(self, table: TableId, bucket: u8) -> Span {
        let mut key = Vec::new();
        encode_key(&mut key, table.index(), &self.partition(bucket), &[]).expect("it is short");
        Span::partition(KeyRef::parse_prefix(&key).expect("it was just encoded"))
    }
}

pub(crate) fn bucket_of(entry: KeyRef<'_>) -> u8 {
    entry.partition().last().map_or(0, |bucket| bucket % BUCKETS)
}

pub(crate) fn entries_of(row: RowRef<'_>) -> impl Iterator<Item = Row> {
    row.terms().map(move |(name, term)| {
        let key = row.key();
        let partition =
            TermHash::of(name, term).partition((key.token().0 % u64::from(BUCKETS)) as u8);
        let name =
            [&(key.partition().len() as u16).to_be_bytes(), key.partition(), key.sort()].concat();
        let hashed;
        let (sort, value) = match name.get(..=NAME_BYTES_MAX) {
            None => (&name, &[][..]),
            Some(start) => {
                hashed = [start, &xxh3_128(&name).to_le_bytes()].concat();
                (&hashed, &name[..])
            }
        };
        let (table, timestamp) = (key.table().index(), row.timestamp());
        RowFields { table, key: &partition, sort, timestamp, value, ..Default::default() }
            .encode()
            .expect("it is short")
    })
}

/// The encoded key of the row that a live entry stands for.
pub(crate) fn target_of(entry: RowRef<'_>) -> Result<Vec<u8>, RowError> {
    let name = if entry.value().is_empty() { entry.key().sort() } else { entry.value() };
    let parts = name
        .split_first_chunk()
        .and_then(|(length, rest)| rest.split_at_checked(u16::from_be_bytes(*length).into()));
    let (partition, sort) = parts.ok_or(RowError::Malformed("an index entry names no row"))?;
    let mut key = Vec::new();
    encode_key(&mut key, entry.key().table().base(), partition, sort).map(|()| key)
}

/// Whether `row` has any term that would lead to this very entry.
pub(crate) fn is_entry_of(entry: KeyRef<'_>, row: RowRef<'_>) -> bool {
    row.terms().any(|(name, term)| entry.partition().starts_with(&TermHash::of(name, term).0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_leads_back_to_its_row_however_long_the_key() {
        for bytes in [1, 511, 512, 4096] {
            let key = &vec![7; bytes];
            let terms = &[(&b"isin"[..], &b"X"[..])];
            let row = RowFields { table: TableId(3), key, sort: key, terms, ..Default::default() }
                .encode()
                .unwrap();
            let entry = entries_of(row.view()).next().unwrap();
            assert_eq!(target_of(entry.view()).unwrap(), row.view().key().bytes());
            let (span, entry) = (
                TermHash::of(b"isin", b"X").span(TableId(3), bucket_of(entry.view().key())),
                entry.view().key(),
            );
            assert!(span.contains(entry) && is_entry_of(entry, row.view()));
        }
    }
}
