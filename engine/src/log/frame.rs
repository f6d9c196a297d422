//! One batch in the log: a header, rows that each follow their four-byte length, zeros, and a parity
//! sector that ends on a block boundary. So no write ever touches a block that holds an earlier batch.
//!
//! The last frames before a crash have no later one to say that they were synced, so damage to them
//! would pass for a torn write. With the parity, any one sector of a frame is rebuilt instead.

use bytes::{Buf, BufMut};
use ringkv_env::{AlignedBuf, BLOCK_BYTES};
use ringkv_wire::{RowRef, Timestamp};

use crate::codec::{checksum_at, take_sized};

pub(crate) const HEADER_BYTES: usize = 32;
const SECTOR_BYTES: usize = 512;
/// The least that follows the rows: a length of zero, and the parity.
pub(super) const TRAILER_BYTES: usize = 4 + SECTOR_BYTES;
/// With it a block of zeros is never a frame, whatever its checksum should be.
const MAGIC: u32 = u32::from_le_bytes(*b"RKL2");
const MAGIC_WITHOUT_PARITY: u32 = u32::from_le_bytes(*b"RKL1");

type Sector = [u8; SECTOR_BYTES];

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
    pub padded_bytes: usize,
}

struct Header {
    rows_end: usize,
    rows_checksum: u32,
    padded_bytes: usize,
    witness: Witness,
}

impl Header {
    fn decode(frame: &[u8], seed: u64, offset: usize) -> Option<Self> {
        let mut fields = frame.get(..HEADER_BYTES)?;
        if fields.get_u32_le() != checksum_at(seed, offset as u64, fields) {
            return None;
        }
        let trailer_bytes = match fields.get_u32_le() {
            MAGIC => TRAILER_BYTES,
            MAGIC_WITHOUT_PARITY => 0,
            _ => return None,
        };
        let rows_end = HEADER_BYTES + fields.get_u32_le() as usize;
        Some(Self {
            rows_end,
            rows_checksum: fields.get_u32_le(),
            padded_bytes: (rows_end + trailer_bytes).next_multiple_of(BLOCK_BYTES),
            witness: Witness {
                synced: fields.get_u32_le(),
                previous_end: fields.get_u32_le(),
                highest_before: Timestamp(fields.get_u64_le()),
            },
        })
    }
}

/// The XOR of `start` and each sector of `bytes`.
fn parity(start: Sector, bytes: &[u8]) -> Sector {
    let mut sum = start;
    for sector in bytes.as_chunks::<SECTOR_BYTES>().0 {
        sum.iter_mut().zip(sector).for_each(|(sum, byte)| *sum ^= byte);
    }
    sum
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
    let filled = batch.len().next_multiple_of(SECTOR_BYTES);
    batch.resize((batch.len() + TRAILER_BYTES).next_multiple_of(BLOCK_BYTES) - SECTOR_BYTES);
    batch.extend_from_slice(&parity([0; _], &batch[..filled]));
}

impl<'a> Frame<'a> {
    /// The whole and intact frame at `offset`, if there is one.
    pub(crate) fn decode(segment: &'a [u8], seed: u64, offset: usize) -> Option<Self> {
        let bytes = segment.get(offset..)?;
        let Header { rows_end, rows_checksum, padded_bytes, witness } =
            Header::decode(bytes, seed, offset)?;
        let bytes = bytes.get(..rows_end)?;
        if rows_checksum != crc32c::crc32c(&bytes[HEADER_BYTES..]) {
            return None;
        }
        let end = rows(bytes).last().map_or(HEADER_BYTES, |(at, row)| at + row.bytes().len());
        (end == bytes.len()).then_some(Self { witness, bytes, padded_bytes })
    }
}

/// Where the frame at `offset` ends, if its header is intact.
pub(crate) fn claimed_end(segment: &[u8], seed: u64, offset: usize) -> Option<usize> {
    Header::decode(segment.get(offset..)?, seed, offset).map(|header| offset + header.padded_bytes)
}

/// Rebuilds the one bad sector of the frame at `offset`, if that makes it whole. Gives its place.
pub(crate) fn mend(segment: &mut [u8], seed: u64, offset: usize) -> Option<usize> {
    let bytes = segment.get(offset..)?;
    let (at, rebuilt) = match Header::decode(bytes, seed, offset) {
        Some(header) => rebuild_rows(bytes.get(..header.padded_bytes)?, &header)?,
        None => (0, rebuild_header(bytes, seed, offset)?),
    };
    let place = offset + at..offset + at + SECTOR_BYTES;
    let before = segment[place.clone()].to_vec();
    segment[place.clone()].copy_from_slice(&rebuilt);
    if Frame::decode(segment, seed, offset).is_some() {
        return Some(place.start);
    }
    segment[place].copy_from_slice(&before);
    None
}

/// The frame's length is lost with its header, so each is tried.
fn rebuild_header(bytes: &[u8], seed: u64, offset: usize) -> Option<Sector> {
    // The first sector cancels out of the sum.
    let mut sector = *bytes.first_chunk()?;
    (1..).zip(bytes.as_chunks::<BLOCK_BYTES>().0).find_map(|(blocks, block)| {
        sector = parity(sector, block);
        let header = Header::decode(&sector, seed, offset)?;
        (header.padded_bytes == blocks * BLOCK_BYTES).then_some(sector)
    })
}

/// A CRC is linear, so what a change of one sector does to it is known without reading the rest.
fn rebuild_rows(frame: &[u8], header: &Header) -> Option<(usize, Sector)> {
    let Header { rows_end, rows_checksum, .. } = *header;
    let error = crc32c::crc32c(&frame[HEADER_BYTES..rows_end]) ^ rows_checksum;
    let flips = parity([0; _], frame);
    (0..rows_end).step_by(SECTOR_BYTES).find_map(|at| {
        let found = &frame[at..][..SECTOR_BYTES];
        let rebuilt = parity(flips, found);
        let part = HEADER_BYTES.saturating_sub(at)..SECTOR_BYTES.min(rows_end - at);
        let after = rows_end - at - part.end;
        let change = crc32c::crc32c(&found[part.clone()]) ^ crc32c::crc32c(&rebuilt[part]);
        (crc32c::crc32c_combine(change, 0, after) == error).then_some((at, rebuilt))
    })
}

/// The rows of a frame, each with its offset in the frame. Padding ends them.
pub(crate) fn rows(frame: &[u8]) -> impl Iterator<Item = (usize, RowRef<'_>)> {
    let mut rest = &frame[HEADER_BYTES..];
    std::iter::from_fn(move || {
        let row = RowRef::parse(take_sized(&mut rest).ok()?).ok()?;
        Some((frame.len() - rest.len() - row.bytes().len(), row))
    })
}
