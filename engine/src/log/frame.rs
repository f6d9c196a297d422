//! One batch in the log: a header, rows that each follow their four-byte length, and zeros up to
//! a block boundary. So no write ever touches a block that holds an earlier batch.

use bytes::{Buf, BufMut};
use ringkv_env::{AlignedBuf, BLOCK_BYTES};
use ringkv_wire::{RowRef, Timestamp};

use crate::codec::{checksum_at, take_sized};

pub(crate) const HEADER_BYTES: usize = 32;
/// With it a block of zeros is never a frame, whatever its checksum should be.
const MAGIC: u32 = u32::from_le_bytes(*b"RKL1");

/// What a frame says of those before it. It tells damage from a torn tail.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Witness {
    /// How much of this segment was synced when the frame was written.
    pub synced: u32,
    /// The end of the segment before this one.
    pub previous_end: u32,
    /// No earlier frame has a higher timestamp.
    pub highest_before: Timestamp,
}

pub(crate) struct Frame<'a> {
    pub witness: Witness,
    /// Without the padding.
    pub bytes: &'a [u8],
}

/// Fills in the header at the start of `batch`, and pads it. `seed` is the segment's id mixed with
/// the shard's salt, so that the frames of a recycled file's earlier life do not count.
pub(crate) fn seal(batch: &mut AlignedBuf, seed: u64, offset: u64, witness: Witness) {
    let (header, rows) = batch.split_at_mut(HEADER_BYTES);
    let mut fields = &mut header[4..];
    fields.put_u32_le(MAGIC);
    fields.put_u32_le(rows.len() as u32);
    fields.put_u32_le(crc32c::crc32c(rows));
    fields.put_u32_le(witness.synced);
    fields.put_u32_le(witness.previous_end);
    fields.put_u64_le(witness.highest_before.0);
    let checksum = checksum_at(seed, offset, &header[4..]);
    header[..4].copy_from_slice(&checksum.to_le_bytes());
    batch.pad_to_block();
}

impl<'a> Frame<'a> {
    /// The whole and intact frame at `offset`, if there is one.
    pub(crate) fn decode(segment: &'a [u8], seed: u64, offset: usize) -> Option<Self> {
        let bytes = segment.get(offset..)?;
        let mut header = bytes.get(..HEADER_BYTES)?;
        let checksum = header.get_u32_le();
        if checksum != checksum_at(seed, offset as u64, header) || header.get_u32_le() != MAGIC {
            return None;
        }
        let bytes = bytes.get(..HEADER_BYTES + header.get_u32_le() as usize)?;
        if header.get_u32_le() != crc32c::crc32c(&bytes[HEADER_BYTES..]) {
            return None;
        }
        let witness = Witness {
            synced: header.get_u32_le(),
            previous_end: header.get_u32_le(),
            highest_before: Timestamp(header.get_u64_le()),
        };
        let end = rows(bytes).last().map_or(HEADER_BYTES, |(at, row)| at + row.bytes().len());
        (end == bytes.len()).then_some(Self { witness, bytes })
    }

    pub(crate) fn padded_bytes(&self) -> usize {
        self.bytes.len().next_multiple_of(BLOCK_BYTES)
    }
}

/// The rows of a frame, each with its offset in the frame. Padding ends them.
pub(crate) fn rows(frame: &[u8]) -> impl Iterator<Item = (usize, RowRef<'_>)> {
    let mut rest = &frame[HEADER_BYTES..];
    std::iter::from_fn(move || {
        let row = RowRef::parse(take_sized(&mut rest).ok()?).ok()?;
        Some((frame.len() - rest.len() - row.bytes().len(), row))
    })
}
