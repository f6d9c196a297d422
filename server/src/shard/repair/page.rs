//! Cuts the rows of some spans into the chunks of one level of the tree.

use std::ops::ControlFlow;

use ringkv_engine::Scanned;
use ringkv_wire::repair::{Chunk, ROWS_MAX, Summary, level_of};
use ringkv_wire::{Cut, Span, Timestamp, Tokens};

/// Past this too a page ends with its current chunk.
const CHUNKS_BYTES_MAX: usize = 128 << 10;
/// Here it ends at once. Rows that do not count are visits too.
const VISITS_MAX: u64 = 128 << 10;
/// Stepping over this many rows between two spans costs about as much as a seek.
const SKIPS_MAX: u64 = 2048;

pub(super) struct Page<'a> {
    /// Those that are not finished.
    spans: &'a [Span],
    level: u8,
    summary: Summary,
    chunks_bytes: usize,
    /// The hash so far, and the timestamp and size of the last row.
    open_chunk: Option<(u64, Timestamp, u32)>,
    visits: u64,
    skips: u64,
}

impl<'a> Page<'a> {
    /// `None` if there are no spans.
    pub(super) fn new(spans: &'a [Span], level: u8) -> Option<Self> {
        let reached = spans.last()?.until.clone();
        let summary = Summary { chunks: Vec::new(), reached, rows: 0, lost: Vec::new() };
        Some(Self { spans, level, summary, chunks_bytes: 0, open_chunk: None, visits: 0, skips: 0 })
    }

    /// The span at whose start a scan must begin, unless the page is complete.
    pub(super) fn next_span(&self) -> Option<&'a Span> {
        self.spans.first()
    }

    /// Takes the scan's next row, which is left out unless it `counts`.
    #[inline]
    pub(super) fn visit(&mut self, row: Scanned<'_>, counts: bool) -> ControlFlow<()> {
        while self.spans.first().is_some_and(|span| span.until.is_before(row.key)) {
            self.end_span();
        }
        let Some(span) = self.spans.first() else { return ControlFlow::Break(()) };
        if span.after.as_ref().is_some_and(|after| !after.is_before(row.key)) {
            self.skips += 1;
            return match self.skips % SKIPS_MAX {
                0 => ControlFlow::Break(()),
                _ => ControlFlow::Continue(()),
            };
        }
        (self.skips, self.visits) = (0, self.visits + 1);
        if counts {
            let hash = self.open_chunk.map_or(0, |chunk| chunk.0).wrapping_add(row.digest.hash);
            self.open_chunk = Some((hash, row.digest.timestamp, row.row_bytes as u32));
            self.summary.rows += 1;
        }
        let is_spent = self.visits >= VISITS_MAX;
        if is_spent || counts && level_of(row.key) >= self.level {
            self.end_chunk(Cut::after_key(row.key));
            self.chunks_bytes += size_of::<Chunk>() + row.key.bytes().len();
            if is_spent || self.summary.rows >= ROWS_MAX || self.chunks_bytes >= CHUNKS_BYTES_MAX {
                (self.summary.reached, self.spans) = (Cut::after_key(row.key), &[]);
                return ControlFlow::Break(());
            }
        }
        ControlFlow::Continue(())
    }

    fn end_span(&mut self) {
        self.end_chunk(self.spans[0].until.clone());
        self.spans = &self.spans[1..];
    }

    fn end_chunk(&mut self, end: Cut) {
        if let Some((hash, timestamp, row_bytes)) = self.open_chunk.take() {
            self.summary.chunks.push(Chunk { end, hash, timestamp, row_bytes });
        }
    }

    /// For when it is complete, or the shard has no more rows.
    pub(super) fn finish(mut self, lost: Vec<Tokens>) -> Summary {
        if !self.spans.is_empty() {
            self.end_span();
        }
        Summary { lost, ..self.summary }
    }
}
