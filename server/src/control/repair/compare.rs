//! Finds where the replicas' pages of one level differ. There is no I/O here.

use std::collections::{BTreeMap, BTreeSet};

use ringkv_wire::repair::{Chunk, Summary};
use ringkv_wire::{Cut, Span};

/// The parts of `spans` that differ, and how far they were compared. Pages can be compared only
/// between cuts that all of them have.
pub(super) fn differing_spans(spans: &[Span], pages: &[Summary]) -> (Vec<Span>, Cut) {
    let reached = least_reached(pages);
    let has_cut = |page: &Summary, cut: &Cut| {
        page.reached == *cut || page.chunks.binary_search_by(|chunk| chunk.end.cmp(cut)).is_ok()
    };
    let inner = pages[0].chunks.iter().map(|chunk| &chunk.end).chain([reached]);
    let common = inner.filter(|cut| pages.iter().all(|page| has_cut(page, cut)));
    let mut cuts = BTreeSet::from_iter(common.chain(spans.iter().map(|span| &span.until)));
    cuts.retain(|cut| *cut <= reached);

    let mut chunks: Vec<_> = pages.iter().map(|page| page.chunks.iter().peekable()).collect();
    let (mut differing, mut after) = (Vec::<Span>::new(), None::<Cut>);
    let has_no_cut = cuts.is_empty() && cuts.insert(reached);
    for &until in &cuts {
        let sums = chunks.iter_mut().map(|chunks| {
            let within = std::iter::from_fn(|| chunks.next_if(|chunk| chunk.end <= *until));
            within.fold(0, |sum: u64, chunk| sum.wrapping_add(chunk.hash))
        });
        if BTreeSet::from_iter(sums).len() > 1 || has_no_cut {
            let stretch = Span { after: after.clone(), until: until.clone() };
            let span = &spans[spans.partition_point(|span| span.until < *until)];
            match (differing.last_mut(), span.overlap(&stretch)) {
                (Some(last), Some(part)) if part.after.as_ref() == Some(&last.until) => {
                    last.until = part.until
                }
                (_, part) => differing.extend(part),
            }
        }
        after = Some(until.clone());
    }
    (differing, after.expect("there is a cut"))
}

/// For pages of level 0: each row that differs, with every replica's version of it.
pub(super) fn differing_rows(pages: &[Summary]) -> (BTreeMap<&Cut, Vec<Option<&Chunk>>>, Cut) {
    let (reached, mut rows) = (least_reached(pages), BTreeMap::new());
    for (replica, page) in pages.iter().enumerate() {
        for row in page.chunks.iter().take_while(|row| row.end <= *reached) {
            rows.entry(&row.end).or_insert_with(|| vec![None; pages.len()])[replica] = Some(row);
        }
    }
    rows.retain(|_, versions| versions.iter().any(|version| *version != versions[0]));
    (rows, reached.clone())
}

fn least_reached(pages: &[Summary]) -> &Cut {
    pages.iter().map(|page| &page.reached).min().expect("there are replicas")
}

#[cfg(test)]
mod tests {
    use ringkv_wire::{Timestamp, Token};

    use super::*;

    fn cut(token: u64) -> Cut {
        Cut::after_token(Token(token))
    }

    fn spans(ends: &[(u64, u64)]) -> Vec<Span> {
        ends.iter()
            .map(|&(after, until)| Span { after: Some(cut(after)), until: cut(until) })
            .collect()
    }

    fn page(chunks: &[(u64, u64)], reached: u64) -> Summary {
        let chunk =
            |&(end, hash)| Chunk { end: cut(end), hash, timestamp: Timestamp(0), row_bytes: 0 };
        Summary {
            chunks: chunks.iter().map(chunk).collect(),
            reached: cut(reached),
            rows: 0,
            lost: Vec::new(),
        }
    }

    #[test]
    fn a_chunk_that_one_replica_cut_in_two_is_the_same_chunk() {
        let pages = [page(&[(20, 7), (90, 1)], 90), page(&[(15, 3), (20, 4), (90, 1)], 90)];
        assert_eq!(differing_spans(&spans(&[(0, 90)]), &pages), (vec![], cut(90)));
    }

    #[test]
    fn differences_are_narrowed_to_common_cuts_and_never_cover_a_gap() {
        let ours = page(&[(5, 1), (10, 2), (25, 3), (30, 4), (40, 5)], 40);
        let theirs = page(&[(5, 1), (25, 9), (30, 4), (50, 6)], 50);
        let found = differing_spans(&spans(&[(0, 10), (20, 90)]), &[ours, theirs]);
        assert_eq!(found, (spans(&[(5, 10), (20, 25)]), cut(30)));
    }

    #[test]
    fn pages_with_no_common_cut_differ_as_far_as_the_shorter_goes() {
        let pages = [page(&[(20, 7)], 20), page(&[(50, 7)], 50)];
        assert_eq!(differing_spans(&spans(&[(3, 90)]), &pages), (spans(&[(3, 20)]), cut(20)));
    }
}
