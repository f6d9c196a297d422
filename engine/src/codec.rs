//! What the disk formats share: bounded reading, checksums and compression.

use std::borrow::Cow;

use bytes::{Buf, BufMut, TryGetError};
use lz4_flex::block;
use ringkv_wire::RowError;
use ringkv_wire::limits::ROW_BYTES_MAX;

/// After bytes that did not compress, this many more pieces are stored without trying.
const SKIPS_AFTER_MISS: u32 = 32;

/// Why bytes from a disk cannot be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Malformed(pub &'static str);

pub(crate) const CUT_SHORT: Malformed = Malformed("it is cut short");
pub(crate) const BAD_CHECKSUM: Malformed = Malformed("its checksum does not match");

impl From<TryGetError> for Malformed {
    fn from(_: TryGetError) -> Self {
        CUT_SHORT
    }
}

impl From<RowError> for Malformed {
    fn from(_: RowError) -> Self {
        Self("it holds a malformed row")
    }
}

/// A range of bytes in a file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Span {
    pub offset: u32,
    pub length: u32,
}

impl Span {
    pub(crate) fn new(offset: u64, length: usize) -> Self {
        let narrow = |number: u64| u32::try_from(number).expect("files are cut below 4 GiB");
        Self { offset: narrow(offset), length: narrow(length as u64) }
    }

    pub(crate) fn encode(self, out: &mut Vec<u8>) {
        out.put_u32_le(self.offset);
        out.put_u32_le(self.length);
    }

    pub(crate) fn decode(bytes: &mut &[u8]) -> Result<Self, Malformed> {
        let span = Self { offset: bytes.try_get_u32_le()?, length: bytes.try_get_u32_le()? };
        check_length(span.length as usize).map(|()| span)
    }
}

/// No page or row is longer, so no length from a disk can cause a huge allocation.
fn check_length(bytes: usize) -> Result<(), Malformed> {
    if bytes <= 2 * ROW_BYTES_MAX { Ok(()) } else { Err(Malformed("a length is out of range")) }
}

#[inline]
pub(crate) fn take<'a>(bytes: &mut &'a [u8], length: usize) -> Result<&'a [u8], Malformed> {
    bytes.split_off(..length).ok_or(CUT_SHORT)
}

/// Takes a four-byte length and that many bytes.
#[inline]
pub(crate) fn take_sized<'a>(bytes: &mut &'a [u8]) -> Result<&'a [u8], Malformed> {
    let length = bytes.try_get_u32_le()?;
    take(bytes, length as usize)
}

pub(crate) fn put_sized(out: &mut Vec<u8>, bytes: &[u8]) {
    out.put_u32_le(bytes.len() as u32);
    out.put_slice(bytes);
}

/// Takes a four-byte count and that many items. Memory grows only with the items that are there.
pub(crate) fn take_list<'a, T>(
    bytes: &mut &'a [u8],
    mut item: impl FnMut(&mut &'a [u8]) -> Result<T, Malformed>,
) -> Result<Vec<T>, Malformed> {
    (0..bytes.try_get_u32_le()?).map(|_| item(bytes)).collect()
}

pub(crate) fn put_list<T>(
    out: &mut Vec<u8>,
    items: impl IntoIterator<Item = T, IntoIter: ExactSizeIterator>,
    mut item: impl FnMut(&mut Vec<u8>, T),
) {
    let items = items.into_iter();
    out.put_u32_le(items.len() as u32);
    items.for_each(|each| item(out, each));
}

/// A checksum that holds only at one place, so that misdirected and stale bytes fail it.
pub(crate) fn checksum_at(file: u64, offset: u64, bytes: &[u8]) -> u32 {
    let place = u128::from(file) | u128::from(offset) << 64;
    crc32c::crc32c_append(crc32c::crc32c(&place.to_le_bytes()), bytes)
}

/// Compresses where it saves a quarter, and costs almost nothing where it does not.
#[derive(Default)]
pub(crate) struct Compressor {
    scratch: Vec<u8>,
    skips: u32,
}

impl Compressor {
    /// The result is compressed if and only if it is shorter.
    pub(crate) fn pack<'a>(&'a mut self, plain: &'a [u8]) -> &'a [u8] {
        if self.skips > 0 {
            self.skips -= 1;
            return plain;
        }
        self.scratch.resize(block::get_maximum_output_size(plain.len()), 0);
        let length = block::compress_into(plain, &mut self.scratch).expect("there is room");
        if length < plain.len() - plain.len() / 4 {
            return &self.scratch[..length];
        }
        self.skips = SKIPS_AFTER_MISS;
        plain
    }
}

pub(crate) fn unpack(stored: &[u8], plain_bytes: usize) -> Result<Cow<'_, [u8]>, Malformed> {
    if stored.len() == plain_bytes {
        return Ok(stored.into());
    }
    check_length(plain_bytes)?;
    let mut plain = vec![0; plain_bytes];
    match block::decompress_into(stored, &mut plain) {
        Ok(length) if length == plain_bytes => Ok(plain.into()),
        _ => Err(Malformed("it does not decompress")),
    }
}
