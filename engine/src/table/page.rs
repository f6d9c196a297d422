//! The unit of reading, checking and caching: checksum (4), plain length (4), stored length (4),
//! the stored bytes, and padding.

use std::rc::Rc;

use bytes::{Buf, Bytes};
use fastbloom::BloomFilter;
use ringkv_env::AlignedBuf;
use ringkv_wire::KeyRef;

use super::Entry;
use super::index::Index;
use crate::codec::{BAD_CHECKSUM, Malformed, Span, checksum_at, take_sized, unpack};

pub(super) const HEADER_BYTES: usize = 12;

/// One key in 700 passes by chance, so an absent key seldom costs a read even with 30 runs.
pub(super) const FILTER_BITS_PER_KEY: usize = 14;
const FILTER_HASHES: u32 = 7;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PageKind {
    Summary,
    Index,
    Filter,
    Block,
}

pub(crate) enum Page {
    Index(Index),
    Filter(BloomFilter),
    Block(Bytes),
}

impl Page {
    /// `bytes` are what lies at `offset` in the table with the id `file`.
    pub(crate) fn decode(
        kind: PageKind,
        file: u64,
        offset: u32,
        mut bytes: &[u8],
    ) -> Result<Self, Malformed> {
        if bytes.try_get_u32_le()? != checksum_at(file, offset.into(), bytes) {
            return Err(BAD_CHECKSUM);
        }
        let plain_bytes = bytes.try_get_u32_le()? as usize;
        let plain = unpack(take_sized(&mut bytes)?, plain_bytes)?;
        match kind {
            PageKind::Summary => Index::decode(&plain, 2).map(Self::Index),
            PageKind::Index => Index::decode(&plain, 1).map(Self::Index),
            PageKind::Filter => match plain.as_chunks() {
                (words @ [_, ..], []) => Ok(Self::Filter(filter_of(
                    words.iter().copied().map(u64::from_le_bytes).collect(),
                ))),
                _ => Err(Malformed("a filter has a wrong length")),
            },
            PageKind::Block => {
                let mut rest = &*plain;
                while !rest.is_empty() {
                    Entry::decode(&mut rest)?;
                }
                Ok(Self::Block(plain.into_owned().into()))
            }
        }
    }

    pub(crate) fn memory_bytes(&self) -> usize {
        size_of::<Self>()
            + match self {
                Self::Index(index) => index.memory_bytes(),
                Self::Filter(filter) => filter.num_bits() / 8,
                Self::Block(block) => block.len(),
            }
    }

    /// Moves it to new memory, unless others hold it too.
    pub(crate) fn reallocate(page: &mut Rc<Self>) {
        *page = Rc::new(match Rc::get_mut(page) {
            Some(Self::Index(index)) => Self::Index(index.clone()),
            Some(Self::Filter(filter)) => Self::Filter(filter.clone()),
            Some(Self::Block(block)) => Self::Block(Bytes::copy_from_slice(block)),
            None => return,
        });
    }

    // A faulty index could name one place as pages of two kinds, so these cannot assume the kind.

    pub(super) fn index(&self) -> Option<&Index> {
        if let Self::Index(index) = self { Some(index) } else { None }
    }

    #[inline]
    pub(super) fn block(&self) -> &Bytes {
        static EMPTY: Bytes = Bytes::new();
        if let Self::Block(block) = self { block } else { &EMPTY }
    }

    pub(super) fn rules_out(&self, key: KeyRef<'_>) -> bool {
        matches!(self, Self::Filter(filter) if !filter.contains_hash(filter_hash(key)))
    }
}

/// Appends a page that will lie at `offset`, padded to a multiple of `align` if that takes at
/// most `padding_max` bytes.
pub(super) fn encode(
    out: &mut AlignedBuf,
    (file, offset): (u64, u64),
    (stored, plain_bytes): (&[u8], usize),
    (align, padding_max): (usize, usize),
) -> Span {
    let start = out.len();
    for word in [0, plain_bytes as u32, stored.len() as u32] {
        out.extend_from_slice(&word.to_le_bytes());
    }
    out.extend_from_slice(stored);
    let end = offset as usize + HEADER_BYTES + stored.len();
    let padding = end.next_multiple_of(align) - end;
    if padding <= padding_max {
        out.resize(out.len() + padding);
    }
    let checksum = checksum_at(file, offset, &out[start + 4..]);
    out[start..][..4].copy_from_slice(&checksum.to_le_bytes());
    Span::new(offset, out.len() - start)
}

#[inline]
pub(super) fn filter_hash(key: KeyRef<'_>) -> u64 {
    xxhash_rust::xxh3::xxh3_64(key.bytes())
}

fn filter_of(words: Vec<u64>) -> BloomFilter {
    BloomFilter::from_vec(words).seed(&0).hashes(FILTER_HASHES)
}

pub(super) fn encode_filter(hashes: &[u64]) -> Vec<u8> {
    let mut filter = filter_of(vec![0; (hashes.len() * FILTER_BITS_PER_KEY).div_ceil(64)]);
    for &hash in hashes {
        filter.insert_hash(hash);
    }
    filter.iter().flat_map(u64::to_le_bytes).collect()
}
