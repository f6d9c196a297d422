//! Keys, and values that prove which key and write they belong to.
//!
//! A value is a pure function of its key, version and length, so any run can check it. Its first
//! eight bytes are the version, masked. The rest is a fixed random pad, XORed with a mask that
//! differs for every value and for every pad's length of it. Making or checking one is so a single
//! vectorised pass, and yet no run of bytes repeats for a compressor to find.

use std::array;
use std::sync::LazyLock;

/// The version, and as many bytes again to tell a real one from noise.
pub(crate) const VALUE_BYTES_MIN: usize = 16;
pub(crate) const KEY_BYTES: usize = 16;
/// Small enough to stay in the first-level cache.
const PAD_WORDS: usize = 512;
const WORD_BYTES: usize = 8;
const PAD_BYTES: usize = PAD_WORDS * WORD_BYTES;

static PAD: LazyLock<[u64; PAD_WORDS]> = LazyLock::new(|| array::from_fn(|at| mix(at as u64)));

/// One of the numbered keys, or its twin that is never written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Key {
    Stored(u64),
    Absent(u64),
}

impl Key {
    pub(crate) fn number_in(bytes: &[u8]) -> Option<u64> {
        str::from_utf8(bytes.strip_prefix(b"key:")?).ok()?.parse().ok()
    }

    /// Stored keys are spelled as valkey-benchmark's are, so that it can read the same data.
    pub(crate) fn bytes(self) -> [u8; KEY_BYTES] {
        let (mut bytes, number) = match self {
            Self::Stored(number) => (*b"key:000000000000", number),
            Self::Absent(number) => (*b"nil:000000000000", number),
        };
        let mut digits = itoa::Buffer::new();
        let digits = digits.format(number).as_bytes();
        bytes[KEY_BYTES - digits.len()..].copy_from_slice(digits);
        bytes
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Value {
    pub(crate) key: u64,
    pub(crate) version: u64,
    pub(crate) bytes: usize,
}

/// The SplitMix64 step. It is written out because stored values depend on it never changing.
fn mix(input: u64) -> u64 {
    let mut word = input.wrapping_add(0x9e37_79b9_7f4a_7c15);
    word = (word ^ word >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    word = (word ^ word >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    word ^ word >> 31
}

/// Spreads a counter over all 64 bits, and is undone by `UNSPREAD`, its inverse modulo 2^64.
const SPREAD: u64 = 0x9e37_79b9_7f4a_7c15;
const UNSPREAD: u64 = 0xf1de_83e1_9937_733d;
const _: () = assert!(SPREAD.wrapping_mul(UNSPREAD) == 1);

impl Value {
    pub(crate) fn append_to(self, out: &mut Vec<u8>) {
        out.extend_from_slice(&(self.version.wrapping_mul(SPREAD) ^ mix(self.key)).to_le_bytes());
        let start = out.len();
        out.resize(start + self.bytes - WORD_BYTES, 0);
        let (pad, mut mask) = (&*PAD, self.seed());
        for part in out[start..].chunks_mut(PAD_BYTES) {
            mask = mix(mask);
            let (words, tail) = part.as_chunks_mut::<WORD_BYTES>();
            for (word, pad) in words.iter_mut().zip(pad) {
                *word = (pad ^ mask).to_le_bytes();
            }
            for (byte, wanted) in tail.iter_mut().zip(mix(!mask).to_le_bytes()) {
                *byte = wanted;
            }
        }
    }

    /// The version in `bytes`, if every one of them is right for a value of this key.
    pub(crate) fn version_in(bytes: &[u8], key: u64) -> Option<u64> {
        let (head, body) = bytes.split_first_chunk().filter(|_| bytes.len() >= VALUE_BYTES_MIN)?;
        let version = (u64::from_le_bytes(*head) ^ mix(key)).wrapping_mul(UNSPREAD);
        let (pad, mut mask) = (&*PAD, Self { key, version, bytes: bytes.len() }.seed());
        let mut difference = 0;
        for part in body.chunks(PAD_BYTES) {
            mask = mix(mask);
            let (words, tail) = part.as_chunks::<WORD_BYTES>();
            for (word, pad) in words.iter().zip(pad) {
                difference |= u64::from_le_bytes(*word) ^ pad ^ mask;
            }
            for (byte, wanted) in tail.iter().zip(mix(!mask).to_le_bytes()) {
                difference |= u64::from(byte ^ wanted);
            }
        }
        (difference == 0).then_some(version)
    }

    fn seed(self) -> u64 {
        mix(mix(self.version) ^ self.key) ^ self.bytes as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn made(key: u64, version: u64, bytes: usize) -> Vec<u8> {
        let mut out = Vec::new();
        Value { key, version, bytes }.append_to(&mut out);
        out
    }

    #[test]
    fn keys_are_sixteen_bytes_of_text() {
        assert_eq!(&Key::Stored(42).bytes(), b"key:000000000042");
        assert_eq!(&Key::Absent(999_999_999).bytes(), b"nil:000999999999");
    }

    #[test]
    fn a_value_of_any_length_gives_back_its_version() {
        for bytes in (16..40).chain(4095..4115).chain([10_240]) {
            let value = made(7, 1234, bytes);
            assert_eq!((value.len(), Value::version_in(&value, 7)), (bytes, Some(1234)));
        }
    }

    #[test]
    fn a_change_to_any_byte_is_caught() {
        for bytes in [16, 100, 8205] {
            let mut value = made(7, 1234, bytes);
            for at in 0..bytes {
                value[at] ^= 1 << (at % 8);
                assert_eq!(Value::version_in(&value, 7), None, "byte {at} of {bytes}");
                value[at] ^= 1 << (at % 8);
            }
        }
    }

    #[test]
    fn a_value_that_is_cut_short_or_torn_or_of_another_key_is_caught() {
        let value = made(7, 1, 10_240);
        assert!((0..value.len()).all(|cut| Value::version_in(&value[..cut], 7).is_none()));
        let torn = [&value[..8192], &made(7, 2, 10_240)[8192..]].concat();
        assert_eq!(Value::version_in(&torn, 7), None);
        assert_eq!(Value::version_in(&value, 8), None);
    }

    #[test]
    fn a_block_of_values_does_not_compress() {
        for bytes in [16, 100, 250, 10_240, 65_536] {
            for key_step in [0, 1] {
                let count = (65_536 / bytes) as u64;
                let block: Vec<_> = (0..count).flat_map(|n| made(n * key_step, n, bytes)).collect();
                let packed = miniz_oxide::deflate::compress_to_vec(&block, 9).len();
                assert!(packed >= block.len(), "{bytes} B values: {packed} of {}", block.len());
            }
        }
    }
}
