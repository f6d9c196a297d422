//! Seeded fuzzing of every decoder of the engine's files.
//!
//! Checksums are made right after each mutation, so that the parsers behind them are reached.

use std::rc::Rc;

use ringkv_env::AlignedBuf;
use ringkv_env::sealed::{self, Format};
use ringkv_sim_world::fuzz;
use ringkv_wire::{Row, RowFields, Timestamp};

use crate::codec::{Compressor, Span};
use crate::files::FileName;
use crate::layout::{LAYOUT, Layout};
use crate::log::frame::{self, Frame, Witness};
use crate::manifest::{MANIFEST, Manifest};
use crate::values::Pointer;

pub(crate) fn sample_row(number: u8) -> Row {
    let (key, sort, value) = (&[number; 3], &[number], &[number; 40]);
    let (terms, timestamp) = (&[(&b"name"[..], &b"term"[..])], Timestamp(number.into()));
    RowFields { key, sort, value, terms, timestamp, ..RowFields::default() }.encode().unwrap()
}

fn fixture(path: &str, format: Format) -> Vec<u8> {
    let path = format!("{}/tests/fixtures/v1/{path}", env!("CARGO_MANIFEST_DIR"));
    sealed::decode(format, &std::fs::read(path).unwrap()).unwrap().to_vec()
}

#[test]
fn any_manifest_is_refused_or_usable() {
    let decode = |bytes: &[u8]| Manifest::decode(bytes, &Rc::default());
    fuzz(&fixture("shard-1-0/manifest-a", MANIFEST.format), |bytes| {
        let Ok(manifest) = decode(bytes) else { return false };
        manifest.version.tables_for(sample_row(1).view().key()).for_each(drop);
        assert_eq!(decode(&manifest.encode()).unwrap().encode(), manifest.encode());
        true
    });
}

#[test]
fn any_layout_or_file_name_is_refused_or_usable() {
    fuzz(&fixture("layout-a", LAYOUT.format), |bytes| Layout::decode(bytes).is_ok());
    fuzz(b"0000000000001c00.sst", |bytes| {
        let name = FileName::parse(&String::from_utf8_lossy(bytes));
        name.inspect(|name| assert_eq!(name.to_string().as_bytes(), bytes)).is_some()
    });
}

#[test]
fn any_log_frame_is_refused_or_yields_all_its_rows() {
    let seal = |rows: &[u8]| {
        let mut batch = AlignedBuf::default();
        batch.resize(frame::HEADER_BYTES);
        batch.extend_from_slice(rows);
        frame::seal(&mut batch, 7, 0, Witness::default());
        batch
    };
    let mut rows = Vec::new();
    (0..3).for_each(|number| crate::codec::put_sized(&mut rows, sample_row(number).view().bytes()));
    fuzz(&rows, |rows| {
        let batch = seal(rows);
        let Some(frame) = Frame::decode(&batch, 7, 0) else { return false };
        let yielded: usize = frame::rows(frame.bytes).map(|(_, row)| 4 + row.bytes().len()).sum();
        assert_eq!(yielded, rows.len());
        true
    });

    let sealed = seal(&rows).to_vec();
    fuzz(&sealed, |bytes| {
        let mut bytes = bytes.to_vec();
        frame::mend(&mut bytes, 7, 0);
        let frame = Frame::decode(&bytes, 7, 0);
        frame.inspect(|frame| assert_eq!(frame.bytes[frame::HEADER_BYTES..], rows)).is_some()
    });

    let whole = seal(&rows)[..frame::HEADER_BYTES + rows.len()].to_vec();
    assert!(Frame::decode(&whole, 8, 0).is_none(), "a frame counts only in its own segment");
    fuzz(&whole, |bytes| {
        Frame::decode(bytes, 7, 0).inspect(|frame| assert_eq!(frame.bytes, whole)).is_some()
    });
}

#[test]
fn any_large_row_is_refused_or_is_the_one_pointed_to() {
    let row = sample_row(5);
    let mut compressor = Compressor::default();
    let packed = compressor.pack(row.view().bytes());
    assert!(packed.len() < row.view().bytes().len());
    for stored in [row.view().bytes(), packed] {
        let mut valid = Vec::new();
        Pointer::to(row.view(), 1, Span::new(0, stored.len())).encode(&mut valid);
        valid.extend_from_slice(stored);
        fuzz(&valid, |bytes| {
            let found =
                Pointer::decode(bytes).and_then(|to| to.decode_row(&bytes[Pointer::BYTES..]));
            found.inspect(|found| assert_eq!(*found, row)).is_ok()
        });
    }
}
