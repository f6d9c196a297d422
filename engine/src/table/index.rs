//! A sparse index: for each block or section, a bound that none of its keys exceeds.
//!
//! A bound is just a token, unless the next block goes on with that token. Then it is a whole key.

use std::ops::Range;

use bytes::{Buf, BufMut};
use ringkv_wire::{Cut, KeyRef, Token, Tokens};

use super::{PageKind, PageRef};
use crate::codec::{Malformed, Span, put_sized, take_sized};

const GUESS_ERROR: usize = 8;

#[derive(Clone, Default)]
pub(crate) struct Index {
    tokens: Vec<Token>,
    /// The first and the last of them, which cost no cache miss here.
    ends: (Token, Token),
    /// Where each bound's key ends in `keys`.
    key_ends: Vec<u32>,
    keys: Vec<u8>,
    /// For each bound, its block; or in a summary, its section's index and filter.
    spans: Vec<Span>,
}

impl Index {
    pub(super) fn len(&self) -> usize {
        self.tokens.len()
    }

    pub(super) fn memory_bytes(&self) -> usize {
        12 * self.len() + self.keys.len() + 8 * self.spans.len()
    }

    pub(super) fn push(&mut self, token: Token, key: &[u8], spans: &[Span]) {
        self.tokens.push(token);
        self.ends = (self.tokens[0], token);
        self.keys.extend_from_slice(key);
        self.key_ends.push(self.keys.len() as u32);
        self.spans.extend_from_slice(spans);
    }

    fn key(&self, at: usize) -> &[u8] {
        if self.keys.is_empty() {
            return &[];
        }
        let start = at.checked_sub(1).map_or(0, |before| self.key_ends[before]);
        &self.keys[start as usize..self.key_ends[at] as usize]
    }

    fn spans(&self, at: usize) -> &[Span] {
        let width = self.spans.len() / self.len();
        &self.spans[at * width..][..width]
    }

    /// The first position that may hold `token` or a later one.
    pub(super) fn seek_token(&self, token: Token) -> usize {
        // Tokens are hashes, so the position can nearly always be guessed to within a cache line.
        let (Token(first), Token(last)) = self.ends;
        let share = token.0.saturating_sub(first) as f64 / last.saturating_sub(first).max(1) as f64;
        let guess = (share.min(1.0) * self.len() as f64) as usize;
        let near = guess.saturating_sub(GUESS_ERROR)..self.len().min(guess + GUESS_ERROR);
        let seek = |range: Range<usize>| {
            range.start + self.tokens[range].partition_point(|&bound| bound < token)
        };
        match seek(near.clone()) {
            at if at == near.start => seek(0..at),
            at if at == near.end => seek(at..self.len()),
            at => at,
        }
    }

    /// The first position that may hold `key` or a later one.
    #[inline]
    pub(super) fn seek(&self, key: KeyRef<'_>) -> usize {
        self.seek_by(key.token(), |bound| bound < key)
    }

    /// The position that may hold keys on both sides of `cut`.
    pub(super) fn seek_cut(&self, cut: &Cut) -> usize {
        self.seek_by(cut.token(), |bound| !cut.is_before(bound))
    }

    /// `is_before` settles the bounds that are keys of that very token.
    #[inline]
    fn seek_by(&self, token: Token, is_before: impl Fn(KeyRef<'_>) -> bool) -> usize {
        let mut low = self.seek_token(token);
        if self.tokens.get(low) != Some(&token) {
            return low;
        }
        let mut high =
            token.0.checked_add(1).map_or(self.len(), |next| self.seek_token(Token(next)));
        while low < high {
            let middle = low.midpoint(high);
            match KeyRef::parse_prefix(self.key(middle)).is_ok_and(&is_before) {
                true => low = middle + 1,
                false => high = middle,
            }
        }
        low
    }

    /// The page at a position, unless it has none of the tokens `within`.
    pub(super) fn page(&self, at: usize, kind: PageKind, within: Tokens) -> Option<PageRef> {
        let last = *self.tokens.get(at)?;
        let first = at.checked_sub(1).map_or(0, |before| {
            self.tokens[before].0.saturating_add(self.key(before).is_empty().into())
        });
        let tokens = Tokens { first: Token(first), last }.overlap(within)?;
        Some(PageRef { kind, span: self.spans(at)[usize::from(kind == PageKind::Filter)], tokens })
    }

    pub(super) fn encode(&self) -> Vec<u8> {
        let mut out = Vec::with_capacity(self.memory_bytes());
        for (at, token) in self.tokens.iter().enumerate() {
            out.put_u64_le(token.0);
            self.spans(at).iter().for_each(|span| span.encode(&mut out));
            put_sized(&mut out, self.key(at));
        }
        out
    }

    pub(super) fn decode(mut bytes: &[u8], width: usize) -> Result<Self, Malformed> {
        let count_max = bytes.len() / (12 + 8 * width);
        let mut index = Self {
            tokens: Vec::with_capacity(count_max),
            ends: Default::default(),
            key_ends: Vec::with_capacity(count_max),
            keys: Vec::new(),
            spans: Vec::with_capacity(count_max * width),
        };
        while !bytes.is_empty() {
            let token = Token(bytes.try_get_u64_le()?);
            for _ in 0..width {
                index.spans.push(Span::decode(&mut bytes)?);
            }
            index.push(token, take_sized(&mut bytes)?, &[]);
        }
        index.tokens.shrink_to_fit();
        index.key_ends.shrink_to_fit();
        index.keys.shrink_to_fit();
        index.spans.shrink_to_fit();
        Ok(index)
    }
}
