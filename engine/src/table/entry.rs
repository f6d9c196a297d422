//! What blocks hold: a four-byte length, whose top bit marks a pointer, and then a whole row or a
//! key with a pointer.

use bytes::{Buf, BufMut};
use ringkv_wire::{Digest, KeyRef, RowRef, Timestamp};

use crate::codec::{Malformed, put_sized, take};
use crate::values::Pointer;

const POINTER_FLAG: u32 = 1 << 31;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Entry<'a> {
    Row(RowRef<'a>),
    Pointer(KeyRef<'a>, Pointer),
}

impl<'a> Entry<'a> {
    #[inline]
    pub(crate) fn key(&self) -> KeyRef<'a> {
        match self {
            Self::Row(row) => row.key(),
            Self::Pointer(key, _) => *key,
        }
    }

    #[inline]
    pub(crate) fn timestamp(&self) -> Timestamp {
        match self {
            Self::Row(row) => row.timestamp(),
            Self::Pointer(_, pointer) => pointer.timestamp,
        }
    }

    #[inline]
    pub(crate) fn digest(&self) -> Digest {
        match self {
            Self::Row(row) => row.digest(),
            Self::Pointer(_, to) => Digest { timestamp: to.timestamp, hash: to.hash },
        }
    }

    #[inline]
    pub(crate) fn state(&self) -> Option<RowRef<'a>> {
        match self {
            Self::Row(row) if row.kind().is_state() => Some(*row),
            _ => None,
        }
    }

    #[inline]
    pub(crate) fn has_terms(&self) -> bool {
        match self {
            Self::Row(row) => row.has_terms(),
            Self::Pointer(_, to) => to.has_terms,
        }
    }

    /// See [`RowRef::dead_since`].
    #[inline]
    pub(crate) fn dead_since(&self) -> Option<Timestamp> {
        match self {
            Self::Row(row) => row.dead_since(),
            Self::Pointer(_, to) => (to.expiry.0 != 0).then(|| to.expiry.max(to.timestamp)),
        }
    }

    #[inline]
    pub(crate) fn row_bytes(&self) -> usize {
        match self {
            Self::Row(row) => row.bytes().len(),
            Self::Pointer(_, to) => to.row_bytes as usize,
        }
    }

    #[inline]
    pub(crate) fn encoded_bytes(&self) -> usize {
        4 + match self {
            Self::Row(row) => row.bytes().len(),
            Self::Pointer(key, _) => key.bytes().len() + Pointer::BYTES,
        }
    }

    #[inline]
    pub(super) fn encode(&self, out: &mut Vec<u8>) {
        match self {
            Self::Row(row) => put_sized(out, row.bytes()),
            Self::Pointer(key, pointer) => {
                out.put_u32_le((key.bytes().len() + Pointer::BYTES) as u32 | POINTER_FLAG);
                out.put_slice(key.bytes());
                pointer.encode(out);
            }
        }
    }

    /// Takes one entry off the front of a block.
    #[inline]
    pub(crate) fn decode(block: &mut &'a [u8]) -> Result<Self, Malformed> {
        let header = block.try_get_u32_le()?;
        let body = take(block, (header & !POINTER_FLAG) as usize)?;
        if header & POINTER_FLAG == 0 {
            return Ok(Self::Row(RowRef::parse(body)?));
        }
        let key = KeyRef::parse_prefix(body)?;
        Ok(Self::Pointer(key, Pointer::decode(&body[key.bytes().len()..])?))
    }

    /// Where the entries start in a block that has been decoded as a page.
    pub(super) fn offsets_in(block: &[u8]) -> impl Iterator<Item = u32> {
        let mut next = 0;
        std::iter::from_fn(move || {
            let header = u32::from_le_bytes(*block[next as usize..].first_chunk()?);
            let after = next + 4 + (header & !POINTER_FLAG);
            Some(std::mem::replace(&mut next, after))
        })
    }

    #[inline]
    pub(super) fn key_at(block: &'a [u8], offset: u32) -> KeyRef<'a> {
        KeyRef::parse_prefix(&block[offset as usize + 4..]).expect("the block was checked")
    }

    /// The entries of a block that has been decoded as a page.
    pub(super) fn all_in(mut block: &'a [u8]) -> impl Iterator<Item = Self> {
        std::iter::from_fn(move || Self::decode(&mut block).ok())
    }
}
