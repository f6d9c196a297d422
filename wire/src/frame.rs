//! Frames: how messages are cut out of a byte stream.
//!
//! A frame is a header, little-endian: payload length (4), crc32c of the payload (4), the length
//! with every bit inverted (4). The payload is an rkyv archive of a request id, a small typed head
//! and an opaque body. The length stands twice so that a damaged one is refused at once and not
//! waited for.

use rkyv::api::high::HighValidator;
use rkyv::bytecheck::CheckBytes;
use rkyv::rancor::{Failure, Strategy};
use rkyv::ser::Serializer;
use rkyv::ser::allocator::{Arena, ArenaHandle};
use rkyv::with::{Inline, InlineAsBox};
use rkyv::{Archive, Deserialize, Serialize};

pub const HEADER_BYTES: usize = 12;

/// After any of these the stream cannot be trusted, and the connection must be closed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum FrameError {
    #[error("a frame of {bytes} bytes is over the limit of {bytes_max}")]
    TooLarge { bytes: usize, bytes_max: usize },
    #[error("a frame's checksum does not match")]
    Corrupt,
    #[error("a frame does not hold a valid message")]
    Invalid,
}

type Encoder<'a> = Strategy<Serializer<&'a mut Vec<u8>, ArenaHandle<'a>, ()>, Failure>;

/// A type that can head a frame.
pub trait Head:
    'static
    + Sized
    + for<'a> Serialize<Encoder<'a>>
    + Archive<
        Archived: for<'a> CheckBytes<HighValidator<'a, Failure>>
                      + Deserialize<Self, Strategy<(), Failure>>,
    >
{
}

impl<T> Head for T where
    T: 'static
        + for<'a> Serialize<Encoder<'a>>
        + Archive<
            Archived: for<'a> CheckBytes<HighValidator<'a, Failure>>
                          + Deserialize<T, Strategy<(), Failure>>,
        >
{
}

#[derive(Archive, Serialize)]
struct Envelope<'a, H> {
    id: u64,
    #[rkyv(with = Inline)]
    head: &'a H,
    #[rkyv(with = InlineAsBox)]
    body: &'a [u8],
}

/// A checked frame. The body is still in the buffer that it arrived in.
#[derive(Debug, PartialEq, Eq)]
pub struct Frame<'a, H> {
    /// Chosen by the asker and repeated in the reply. Replies come in any order.
    pub id: u64,
    pub head: H,
    pub body: &'a [u8],
}

/// What the front of a buffer holds.
#[derive(Debug, PartialEq, Eq)]
pub enum Decoded<'a, H> {
    /// A frame that took up `bytes` of the buffer.
    Complete { frame: Frame<'a, H>, bytes: usize },
    /// The buffer must hold `bytes` in all before more can be said.
    Incomplete { bytes: usize },
}

/// Appends one frame to `out`.
#[inline]
pub fn encode<H: Head>(out: &mut Vec<u8>, id: u64, head: &H, body: &[u8]) {
    let start = out.len();
    out.reserve(HEADER_BYTES + body.len() + size_of::<ArchivedEnvelope<H>>());
    out.extend_from_slice(&[0; HEADER_BYTES]);
    // Archives use relative pointers and need no alignment, so one can start anywhere in `out`.
    let mut arena = Arena::new();
    let mut serializer = Serializer::new(&mut *out, arena.acquire(), ());
    rkyv::api::serialize_using::<_, Failure>(&Envelope { id, head, body }, &mut serializer)
        .expect("appending to a Vec cannot fail");

    let (header, payload) = out[start..].split_at_mut(HEADER_BYTES);
    let length = payload.len() as u32;
    let words = [length, crc32c::crc32c(payload), !length];
    header.copy_from_slice(words.map(u32::to_le_bytes).as_flattened());
}

#[inline]
fn word(header: &[u8; HEADER_BYTES], index: usize) -> u32 {
    u32::from_le_bytes(header.as_chunks().0[index])
}

/// Reads the frame at the front of `buffer`, whose payload may be at most `bytes_max` long.
#[inline]
pub fn decode<H: Head>(buffer: &[u8], bytes_max: usize) -> Result<Decoded<'_, H>, FrameError> {
    let Some((header, rest)) = buffer.split_first_chunk::<HEADER_BYTES>() else {
        return Ok(Decoded::Incomplete { bytes: HEADER_BYTES });
    };
    if word(header, 2) != !word(header, 0) {
        return Err(FrameError::Corrupt);
    }
    let length = word(header, 0) as usize;
    if length > bytes_max {
        return Err(FrameError::TooLarge { bytes: length, bytes_max });
    }
    let bytes = HEADER_BYTES + length;
    let Some(payload) = rest.get(..length) else {
        return Ok(Decoded::Incomplete { bytes });
    };
    if word(header, 1) != crc32c::crc32c(payload) {
        return Err(FrameError::Corrupt);
    }

    let envelope =
        rkyv::access::<ArchivedEnvelope<H>, Failure>(payload).map_err(|_| FrameError::Invalid)?;
    let head = rkyv::api::deserialize_using::<H, _, Failure>(&envelope.head, &mut ())
        .map_err(|_| FrameError::Invalid)?;
    let frame = Frame { id: envelope.id.to_native(), head, body: envelope.body.get() };
    Ok(Decoded::Complete { frame, bytes })
}

/// Checks a frame as it passes, and keeps only enough to find its id.
pub struct Skimmer {
    bytes_left: usize,
    /// That of the header, and that of the payload so far.
    checksums: [u32; 2],
    /// An archive ends in its root, which starts with the id.
    root: Vec<u8>,
    root_bytes: usize,
}

impl Skimmer {
    /// `header` is of a frame that [`decode`] has found incomplete.
    pub fn new<H: Head>(header: &[u8; HEADER_BYTES]) -> Self {
        Self {
            bytes_left: word(header, 0) as usize,
            checksums: [word(header, 1), 0],
            root: Vec::new(),
            root_bytes: size_of::<ArchivedEnvelope<H>>(),
        }
    }

    /// Says how many of `bytes` are the frame's.
    pub fn take(&mut self, bytes: &[u8]) -> usize {
        let part = &bytes[..bytes.len().min(self.bytes_left)];
        let before_root = self.bytes_left.saturating_sub(self.root_bytes).min(part.len());
        self.root.extend_from_slice(&part[before_root..]);
        self.checksums[1] = crc32c::crc32c_append(self.checksums[1], part);
        self.bytes_left -= part.len();
        part.len()
    }

    /// `None` until the whole frame has passed.
    pub fn id(&self) -> Result<Option<u64>, FrameError> {
        match self.root.first_chunk() {
            _ if self.bytes_left > 0 => Ok(None),
            _ if self.checksums[0] != self.checksums[1] => Err(FrameError::Corrupt),
            Some(&id) if self.root.len() == self.root_bytes => Ok(Some(u64::from_le_bytes(id))),
            _ => Err(FrameError::Invalid),
        }
    }
}

/// A frame after `prefix`, for a message that travels inside another's body.
pub fn pack<H: Head>(prefix: &[u8], head: &H, body: &[u8]) -> Vec<u8> {
    let mut out = prefix.to_vec();
    encode(&mut out, 0, head, body);
    out
}

/// The head and the body of what [`pack`] made, given without its prefix.
pub fn unpack<H: Head>(bytes: &[u8]) -> Result<(H, &[u8]), FrameError> {
    match decode(bytes, bytes.len())? {
        Decoded::Complete { frame, .. } => Ok((frame.head, frame.body)),
        Decoded::Incomplete { .. } => Err(FrameError::Invalid),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Epoch;
    use crate::message::{Answer, Failure, FailureKind, Reply};

    fn reply() -> Reply {
        let failure = Failure::new(FailureKind::Invalid, "a message too long to be kept inline");
        Reply { epoch: Epoch(3), answer: Answer::from(failure) }
    }

    fn encoded() -> Vec<u8> {
        let mut out = Vec::new();
        encode(&mut out, 9, &reply(), b"body");
        out
    }

    #[test]
    fn a_frame_reads_back_from_any_offset() {
        for offset in 0..9 {
            let mut out = vec![0xee; offset];
            encode(&mut out, 9, &reply(), b"body");
            let frame = Frame { id: 9, head: reply(), body: b"body" };
            let bytes = out.len() - offset;
            assert_eq!(decode(&out[offset..], 999), Ok(Decoded::Complete { frame, bytes }));
        }
    }

    #[test]
    fn a_partial_frame_asks_for_more() {
        let whole = encoded();
        for cut in 0..whole.len() {
            let bytes = if cut < HEADER_BYTES { HEADER_BYTES } else { whole.len() };
            assert_eq!(decode::<Reply>(&whole[..cut], 999), Ok(Decoded::Incomplete { bytes }));
        }
    }

    #[test]
    fn a_skimmed_frame_gives_its_id_however_it_is_cut() {
        let skim = |bytes: &[u8], step| {
            let (header, payload) = bytes.split_first_chunk().unwrap();
            let (mut skimmer, stream) =
                (Skimmer::new::<Reply>(header), [payload, b"next"].concat());
            assert_eq!(skimmer.id(), Ok(None));
            assert_eq!(
                stream.chunks(step).map(|part| skimmer.take(part)).sum::<usize>(),
                payload.len()
            );
            skimmer.id()
        };
        let mut bytes = encoded();
        (1..bytes.len()).for_each(|step| assert_eq!(skim(&bytes, step), Ok(Some(9))));
        bytes[HEADER_BYTES] ^= 1;
        assert_eq!(skim(&bytes, 7), Err(FrameError::Corrupt));
    }

    #[test]
    fn any_flipped_bit_is_corruption() {
        for bit in 0..encoded().len() * 8 {
            let mut bytes = encoded();
            bytes[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(decode::<Reply>(&bytes, 999), Err(FrameError::Corrupt));
        }
    }

    #[test]
    fn an_oversized_frame_is_refused_by_its_header() {
        let refused = decode::<Reply>(&encoded()[..HEADER_BYTES], 8).unwrap_err();
        assert!(matches!(refused, FrameError::TooLarge { bytes_max: 8, .. }));
    }

    #[test]
    fn a_bad_archive_under_good_checksums_is_invalid_and_never_a_panic() {
        let mut invalid = 0;
        for at in HEADER_BYTES..encoded().len() {
            for byte in [0x00, 0x01, 0x7f, 0x80, 0xff] {
                let mut bytes = encoded();
                bytes[at] = byte;
                let payload_checksum = crc32c::crc32c(&bytes[HEADER_BYTES..]);
                bytes[4..8].copy_from_slice(&payload_checksum.to_le_bytes());
                invalid += usize::from(decode::<Reply>(&bytes, 999) == Err(FrameError::Invalid));
            }
        }
        assert!(invalid > 50, "{invalid}");
    }
}
