use ringkv_env::AlignedBuf;
use ringkv_sim_world::fuzz;
use ringkv_wire::{Token, Tokens};

use super::index::Index;
use super::{Entry, Page, PageKind, page};
use crate::codec::{Compressor, Span, checksum_at};
use crate::fuzz::sample_row;
use crate::values::Pointer;

/// Fuzzes all of a page that follows its checksum, plain and compressed, and then uses the page.
fn fuzz_page(kind: PageKind, plain: &[u8]) {
    for stored in [plain, Compressor::default().pack(plain)] {
        let mut valid = AlignedBuf::default();
        page::encode(&mut valid, (1, 0), (stored, plain.len()), (1, 0));
        assert!(Page::decode(kind, 2, 0, &valid).is_err(), "a page counts only in its own file");
        assert!(Page::decode(kind, 1, 8, &valid).is_err(), "and only at its own offset");
        fuzz(&valid[4..], |body| {
            let bytes = [&checksum_at(1, 0, body).to_le_bytes(), body].concat();
            Page::decode(kind, 1, 0, &bytes).inspect(|page| search(kind, page)).is_ok()
        });
    }
}

fn search(kind: PageKind, page: &Page) {
    let all = Tokens { first: Token(0), last: Token(u64::MAX) };
    let child = if kind == PageKind::Summary { PageKind::Filter } else { PageKind::Block };
    for row in (0..4).map(sample_row) {
        let key = row.view().key();
        page.rules_out(key);
        page.index().map(|index| index.page(index.seek(key), child, all));
    }
    let walked: usize = Entry::all_in(page.block()).map(|entry| entry.encoded_bytes()).sum();
    assert!(walked <= page.block().len());
}

#[test]
fn any_block_is_refused_or_usable() {
    let mut block = Vec::new();
    for row in (0..3).map(sample_row) {
        let row = row.view();
        Entry::Row(row).encode(&mut block);
        Entry::Pointer(row.key(), Pointer::to(row, 9, Span::new(36, 500))).encode(&mut block);
    }
    fuzz_page(PageKind::Block, &block);
}

#[test]
fn any_index_or_summary_is_refused_or_usable() {
    let mut rows = Vec::from_iter((0..4).map(sample_row));
    rows.sort_by_key(|row| row.view().key().token());
    for (kind, width) in [(PageKind::Index, 1), (PageKind::Summary, 2)] {
        let mut index = Index::default();
        for (at, key) in rows.iter().map(|row| row.view().key()).enumerate() {
            let bound = if at % 2 == 0 { key.bytes() } else { &[] };
            index.push(key.token(), bound, &[Span::new(100, 20); 2][..width]);
        }
        fuzz_page(kind, &index.encode());
    }
}

#[test]
fn any_filter_is_refused_or_usable() {
    fuzz_page(PageKind::Filter, &page::encode_filter(&[1, 2, 3, 4, 5, 6, 7, 8, 9]));
}

/// The bits were worked out from the formula in docs/disk-formats.md, without the library.
#[test]
fn filters_set_the_documented_bits() {
    let hashes =
        Vec::from_iter((1..=9_u64).map(|number| number.wrapping_mul(0x9e37_79b9_7f4a_7c15)));
    assert_eq!(page::encode_filter(&hashes), 0x31422685861c81905d2a1219cd1a6c48_u128.to_le_bytes());
}
