//! A row's key: token (8), table (4), key length (2), sort key length (2), key, sort key.

use std::cmp::Ordering;

use super::{RowError, field};
use crate::limits::{KEY_BYTES_MAX, SORT_BYTES_MAX};
use crate::{TableId, Token};

const TABLE_AT: usize = 8;
const KEY_LENGTH_AT: usize = 12;
const SORT_LENGTH_AT: usize = 14;
pub(super) const HEADER_BYTES: usize = 16;

/// An encoded key whose lengths have been checked. Equal keys have equal bytes. Keys sort by
/// token, table, partition key and sort key, which is not the order of their bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct KeyRef<'a>(pub(super) &'a [u8]);

/// Appends the encoded key to `out`, or nothing if it is invalid.
#[inline]
pub fn encode_key(
    out: &mut Vec<u8>,
    table: TableId,
    key: &[u8],
    sort: &[u8],
) -> Result<(), RowError> {
    check_lengths(key.len(), sort.len())?;
    out.reserve(HEADER_BYTES + key.len() + sort.len());
    out.extend_from_slice(&Token::of(key).0.to_le_bytes());
    out.extend_from_slice(&table.0.to_le_bytes());
    out.extend_from_slice(&(key.len() as u16).to_le_bytes());
    out.extend_from_slice(&(sort.len() as u16).to_le_bytes());
    out.extend_from_slice(key);
    out.extend_from_slice(sort);
    Ok(())
}

/// Moves the encoded key at the start of `bytes` to another table.
pub fn set_table(bytes: &mut [u8], table: TableId) {
    bytes[TABLE_AT..KEY_LENGTH_AT].copy_from_slice(&table.0.to_le_bytes());
}

#[inline]
fn check_lengths(key_bytes: usize, sort_bytes: usize) -> Result<(), RowError> {
    match (key_bytes, sort_bytes) {
        (0, _) => Err(RowError::EmptyKey),
        (bytes, _) if bytes > KEY_BYTES_MAX => Err(RowError::KeyTooLarge(bytes)),
        (_, bytes) if bytes > SORT_BYTES_MAX => Err(RowError::SortTooLarge(bytes)),
        _ => Ok(()),
    }
}

#[inline]
fn length_at(bytes: &[u8], at: usize) -> usize {
    u16::from_le_bytes(field(bytes, at)).into()
}

impl<'a> KeyRef<'a> {
    /// Reads the key at the start of `bytes`, which may go on as a row does.
    #[inline]
    pub fn parse_prefix(bytes: &'a [u8]) -> Result<Self, RowError> {
        let header = bytes.get(..HEADER_BYTES).ok_or(RowError::Malformed("cut short"))?;
        check_lengths(length_at(header, KEY_LENGTH_AT), length_at(header, SORT_LENGTH_AT))?;
        bytes.get(..Self::encoded_length(header)).map(Self).ok_or(RowError::Malformed("cut short"))
    }

    #[inline]
    pub(super) fn encoded_length(bytes: &[u8]) -> usize {
        HEADER_BYTES + length_at(bytes, KEY_LENGTH_AT) + length_at(bytes, SORT_LENGTH_AT)
    }

    /// For keys from outside the cluster: under a false token a row would never be found again.
    #[inline]
    pub fn verify_token(self) -> Result<(), RowError> {
        let matches = self.token() == Token::of(self.partition());
        if matches { Ok(()) } else { Err(RowError::Malformed("the token is not its key's")) }
    }

    /// Which of the two a walk in that direction meets first.
    #[inline]
    pub fn order(self, other: KeyRef<'_>, reverse: bool) -> Ordering {
        let order = KeyRef(self.0).cmp(&other);
        if reverse { order.reverse() } else { order }
    }

    #[inline]
    pub fn bytes(self) -> &'a [u8] {
        self.0
    }

    #[inline]
    pub fn token(self) -> Token {
        Token(u64::from_le_bytes(field(self.0, 0)))
    }

    #[inline]
    pub fn table(self) -> TableId {
        TableId(u32::from_le_bytes(field(self.0, TABLE_AT)))
    }

    #[inline]
    pub fn partition(self) -> &'a [u8] {
        &self.0[HEADER_BYTES..][..length_at(self.0, KEY_LENGTH_AT)]
    }

    #[inline]
    pub fn sort(self) -> &'a [u8] {
        &self.0[HEADER_BYTES + length_at(self.0, KEY_LENGTH_AT)..]
    }
}

impl Ord for KeyRef<'_> {
    #[inline]
    fn cmp(&self, other: &Self) -> Ordering {
        let rest = |key: &Self| (key.table(), key.partition(), key.sort());
        self.token().cmp(&other.token()).then_with(|| rest(self).cmp(&rest(other)))
    }
}

impl PartialOrd for KeyRef<'_> {
    #[inline]
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

/// A key that leads to the shard which holds `token`.
pub fn key_at(table: TableId, token: Token) -> Vec<u8> {
    let mut key = Vec::new();
    encode_key(&mut key, table, b"*", &[]).expect("it is short");
    key[..8].copy_from_slice(&token.0.to_le_bytes());
    key
}
