//! From a partition key to its place on the ring, and from there to a shard.

use std::ops::RangeInclusive;

use rkyv::{Archive, Deserialize, Serialize};

/// A position on the ring: XXH3-64 of the partition key.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Archive,
    Serialize,
    Deserialize,
    serde::Serialize,
    serde::Deserialize,
)]
pub struct Token(pub u64);

/// A range of tokens, with both ends included.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Archive,
    Serialize,
    Deserialize,
    serde::Serialize,
    serde::Deserialize,
)]
pub struct Tokens {
    pub first: Token,
    pub last: Token,
}

/// One of the ring's 65,536 equal parts, the unit of ownership.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Slice(pub u16);

const SLICE_SHIFT: u32 = 48;

impl Token {
    #[inline]
    pub fn of(partition_key: &[u8]) -> Self {
        Self(xxhash_rust::xxh3::xxh3_64(partition_key))
    }

    #[inline]
    pub fn slice(self) -> Slice {
        Slice((self.0 >> SLICE_SHIFT) as u16)
    }
}

impl Tokens {
    pub const ALL: Self = Self { first: Token(0), last: Token(u64::MAX) };

    pub fn only(token: Token) -> Self {
        Self { first: token, last: token }
    }

    #[inline]
    pub fn contains(self, token: Token) -> bool {
        self.first <= token && token <= self.last
    }

    pub fn overlap(self, other: Self) -> Option<Self> {
        let both = Self { first: self.first.max(other.first), last: self.last.min(other.last) };
        (both.first <= both.last).then_some(both)
    }

    pub fn hull(self, other: Self) -> Self {
        Self { first: self.first.min(other.first), last: self.last.max(other.last) }
    }

    /// The parts of this range that lie in any of `others`, in order and apart from each other.
    pub fn within(self, others: &[Self]) -> Vec<Self> {
        let mut parts = Vec::from_iter(others.iter().filter_map(|&other| self.overlap(other)));
        parts.sort_unstable();
        parts.dedup_by(|next, kept| {
            let touches = next.first.0 <= kept.last.0.saturating_add(1);
            if touches {
                *kept = kept.hull(*next);
            }
            touches
        });
        parts
    }

    /// The parts of `ranges` that lie in none of `others`. Both are in order and do not overlap.
    pub fn difference(ranges: &[Self], mut others: &[Self]) -> Vec<Self> {
        let mut parts = Vec::new();
        for &Self { first, last } in ranges {
            others = &others[others.partition_point(|other| other.last < first)..];
            let mut next = Some(first);
            for other in others.iter().take_while(|other| other.first <= last) {
                let gap = next.filter(|&next| next < other.first);
                parts.extend(gap.map(|first| Self { first, last: Token(other.first.0 - 1) }));
                next = other.last.0.checked_add(1).map(Token);
            }
            parts.extend(next.filter(|&next| next <= last).map(|first| Self { first, last }));
        }
        parts
    }

    /// Rounded down.
    pub fn slices(self) -> u64 {
        ((u128::from(self.last.0 - self.first.0) + 1) >> SLICE_SHIFT) as u64
    }
}

impl From<RangeInclusive<Slice>> for Tokens {
    fn from(slices: RangeInclusive<Slice>) -> Self {
        Self { first: slices.start().first_token(), last: slices.end().last_token() }
    }
}

impl Slice {
    pub const COUNT: u32 = 1 << 16;

    pub fn first_token(self) -> Token {
        Token(u64::from(self.0) << SLICE_SHIFT)
    }

    pub fn last_token(self) -> Token {
        Token(self.first_token().0 | ((1 << SLICE_SHIFT) - 1))
    }

    /// The shard that holds this slice on a node with `shards` of them. Each shard has one run of
    /// slices, so a sorted file stays useful when the number of shards changes.
    #[inline]
    pub fn shard(self, shards: u16) -> u16 {
        (u32::from(self.0) * u32::from(shards) / Self::COUNT) as u16
    }

    /// The inverse of [`Slice::shard`].
    pub fn of_shard(shard: u16, shards: u16) -> RangeInclusive<Slice> {
        let start = |shard: u32| (shard * Self::COUNT).div_ceil(u32::from(shards));
        let shard = u32::from(shard);
        Slice(start(shard) as u16)..=Slice((start(shard + 1) - 1) as u16)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tokens_are_the_published_xxh3() {
        assert_eq!(Token::of(b""), Token(0x2d06_8005_38d3_94c2));
        assert_eq!(Token::of(b"abc"), Token(0x78af_5f94_892f_3950));
    }

    #[test]
    fn the_parts_within_other_ranges_are_sorted_and_joined() {
        let range = |first, last| Tokens { first: Token(first), last: Token(last) };
        let others = [range(40, 99), range(0, 12), range(13, 14), range(11, 13), range(20, 20)];
        assert_eq!(range(10, 50).within(&others), [range(10, 14), range(20, 20), range(40, 50)]);
    }

    #[test]
    fn a_difference_leaves_what_no_other_range_covers() {
        let range = |first, last| Tokens { first: Token(first), last: Token(last) };
        let others = [range(0, 10), range(15, 32), range(40, 40), range(70, u64::MAX)];
        let left = Tokens::difference(&[range(5, 20), range(30, 50), range(60, u64::MAX)], &others);
        assert_eq!(left, [range(11, 14), range(33, 39), range(41, 50), range(60, 69)]);
    }

    #[test]
    fn every_slice_lies_in_the_range_of_its_shard_alone() {
        for shards in [1, 2, 3, 7, 64, 1000] {
            let ranges: Vec<_> = (0..shards).map(|shard| Slice::of_shard(shard, shards)).collect();
            let covered: u32 = ranges.iter().map(|r| u32::from(r.end().0 - r.start().0) + 1).sum();
            assert_eq!(covered, Slice::COUNT);
            for slice in (0..=u16::MAX).map(Slice) {
                assert!(ranges[usize::from(slice.shard(shards))].contains(&slice));
            }
        }
    }
}
