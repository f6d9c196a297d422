//! Sort keys made of parts, whose bytes sort as the parts do.
//!
//! ```
//! use ringkv_client::tuple::Tuple;
//!
//! let key = Tuple::new().text("INR").descending().int(-5);
//! assert!(Tuple::new().text("INR").descending().int(7) < key);
//! let mut parts = Tuple::read(key.as_ref());
//! assert_eq!((parts.text().unwrap(), parts.descending().int().unwrap()), ("INR".into(), -5));
//! ```
//!
//! Parts carry no type, so all keys of a partition must be built in the same way. A number is 8
//! big-endian bytes, with its sign flipped. Text ends with `00 00`, and a `00` in it is `00 ff`.
//! A descending part is inverted.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

const SIGN: u64 = 1 << 63;

/// A sort key, built part by part. Its bytes are its `as_ref()`.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Tuple {
    bytes: Vec<u8>,
    /// For the next part.
    mask: u8,
}

/// Takes a key apart. A part that is not there gives `None`.
#[derive(Clone, Debug)]
pub struct Parts<'a> {
    rest: &'a [u8],
    mask: u8,
}

impl Tuple {
    /// With no parts.
    pub fn new() -> Self {
        Self::default()
    }

    /// The parts of a key, to be taken in the order in which they were added.
    pub fn read(bytes: &[u8]) -> Parts<'_> {
        Parts { rest: bytes, mask: 0 }
    }

    /// Makes the next part sort highest first.
    pub fn descending(self) -> Self {
        Self { mask: u8::MAX, ..self }
    }

    /// Adds an unsigned number.
    pub fn uint(self, number: u64) -> Self {
        self.push(number.to_be_bytes())
    }

    /// Adds a signed number.
    pub fn int(self, number: i64) -> Self {
        self.uint(number.cast_unsigned() ^ SIGN)
    }

    /// To the microsecond, for 290,000 years on either side of 1970.
    pub fn time(self, time: SystemTime) -> Self {
        let nanos = time.duration_since(UNIX_EPOCH).map_or_else(
            |before| -(before.duration().as_nanos() as i128),
            |after| after.as_nanos() as i128,
        );
        self.int(nanos.div_euclid(1000).clamp(i64::MIN.into(), i64::MAX.into()) as i64)
    }

    /// Adds text, which sorts as its UTF-8 does.
    pub fn text(self, text: &str) -> Self {
        self.bytes(text.as_bytes())
    }

    /// Adds any bytes. They sort before all longer ones that start with them.
    pub fn bytes(self, bytes: &[u8]) -> Self {
        let escaped = bytes
            .iter()
            .flat_map(|&byte| [byte, u8::MAX].into_iter().take(1 + usize::from(byte == 0)));
        self.push(escaped.chain([0, 0]))
    }

    /// The `to` of a scan over all keys that start with these parts. `None` if no key is higher.
    pub fn end(&self) -> Option<Vec<u8>> {
        let last = self.bytes.iter().rposition(|&byte| byte != u8::MAX)?;
        Some([&self.bytes[..last], &[self.bytes[last] + 1]].concat())
    }

    fn push(mut self, part: impl IntoIterator<Item = u8>) -> Self {
        let mask = std::mem::take(&mut self.mask);
        self.bytes.extend(part.into_iter().map(|byte| byte ^ mask));
        self
    }
}

impl AsRef<[u8]> for Tuple {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Parts<'_> {
    /// The bytes of the parts that are not taken yet.
    pub fn rest(&self) -> &[u8] {
        self.rest
    }

    /// Says that the next part was added after [`Tuple::descending`].
    pub fn descending(&mut self) -> &mut Self {
        self.mask = u8::MAX;
        self
    }

    /// Takes what [`Tuple::uint`] added.
    pub fn uint(&mut self) -> Option<u64> {
        let (mask, (part, rest)) =
            (std::mem::take(&mut self.mask), self.rest.split_first_chunk::<8>()?);
        self.rest = rest;
        Some(u64::from_be_bytes(part.map(|byte| byte ^ mask)))
    }

    /// Takes what [`Tuple::int`] added.
    pub fn int(&mut self) -> Option<i64> {
        self.uint().map(|bits| (bits ^ SIGN).cast_signed())
    }

    /// Takes what [`Tuple::time`] added.
    pub fn time(&mut self) -> Option<SystemTime> {
        let micros = self.int()?;
        let distance = Duration::from_micros(micros.unsigned_abs());
        if micros < 0 { UNIX_EPOCH.checked_sub(distance) } else { UNIX_EPOCH.checked_add(distance) }
    }

    /// Takes what [`Tuple::text`] added.
    pub fn text(&mut self) -> Option<String> {
        String::from_utf8(self.bytes()?).ok()
    }

    /// Takes what [`Tuple::bytes`] added.
    pub fn bytes(&mut self) -> Option<Vec<u8>> {
        let (mask, mut part) = (std::mem::take(&mut self.mask), Vec::new());
        let mut next = || self.rest.split_off_first().map(|byte| byte ^ mask);
        loop {
            match next()? {
                0 if next()? == 0 => return Some(part),
                byte => part.push(byte),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cmp::Reverse;

    use super::*;

    #[test]
    fn keys_sort_as_their_parts_do_and_read_back() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut draw = |_| {
            let mut text =
                || Vec::from_iter((0..random.usize(..3)).map(|_| [0, 1, 255][random.usize(..3)]));
            let texts = (text(), Reverse(text()));
            let micros = Duration::from_micros(random.u64(..2));
            let time = if random.bool() { UNIX_EPOCH + micros } else { UNIX_EPOCH - micros };
            (texts, Reverse([i64::MIN, -1, 0, i64::MAX][random.usize(..4)]), time)
        };
        let mut keys = Vec::new();
        for parts @ ((first, Reverse(second)), Reverse(number), time) in
            &Vec::from_iter((0..2000).map(&mut draw))
        {
            let prefix = Tuple::new().bytes(first);
            let key =
                prefix.clone().descending().bytes(second).descending().int(*number).time(*time);
            let mut read = Tuple::read(key.as_ref());
            let texts = (read.bytes().unwrap(), Reverse(read.descending().bytes().unwrap()));
            assert_eq!(
                &(texts, Reverse(read.descending().int().unwrap()), read.time().unwrap()),
                parts
            );
            assert!(prefix < key && key.as_ref() < &prefix.end().unwrap()[..]);
            keys.push((key, parts.clone()));
        }
        keys.sort();
        assert!(keys.is_sorted_by_key(|key| key.1.clone()));
    }
}
