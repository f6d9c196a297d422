//! A data directory written by each version of the disk formats, which must stay readable.
//!
//! After a change of format, add a directory with `RINGKV_NEW_FIXTURE=/abs/path cargo test`.

use std::fs;
use std::path::{Path, PathBuf};

use ringkv_wire::Row;

use crate::rig::{DIR, Rig, row};

/// Row `key` of the fixture. Its bytes depend on nothing that could change.
fn fixture_row(key: u32) -> Row {
    let scrambled = |bytes: u32| {
        Vec::from_iter(
            (0..bytes).map(|at| xxhash_rust::xxh3::xxh3_64(&(key << 16 | at).to_le_bytes()) as u8),
        )
    };
    let value = match key {
        0..30 => Some(vec![key as u8; 80]),
        30..60 => Some(scrambled(40)),
        60..62 => Some(vec![key as u8; 700]),
        62..70 => Some(scrambled(3000)),
        _ => None,
    };
    row(key, 1_000_000 + u64::from(key), value.as_deref())
}

/// Tables with plain and compressed blocks, a kept segment, a packed value file, a log, and a
/// record of damage. Gives the rig once its node has stopped.
fn build() -> Rig {
    let mut rig = Rig::new(1);
    rig.options.memtable_bytes = 1 << 20;
    rig.run(async |node| {
        node.send(LOST_KEY, row(LOST_KEY, 1, None)).await.unwrap();
        node.flush().await;
        node.close().await;
    });
    rig.drive().remove_file(&rig.files("sst")[0]);
    rig.run(async |node| {
        for (keys, flushes) in [(0..62, true), (62..67, true), (67..75, false)] {
            for put in Vec::from_iter(keys.map(|key| node.send(key, fixture_row(key)))) {
                put.await.unwrap();
            }
            if flushes {
                node.flush().await;
            }
        }
        node.close().await;
    });
    rig
}

const LOST_KEY: u32 = 101;

fn check(rig: &Rig) {
    rig.run(async |node| {
        for key in 0..75 {
            let expected = fixture_row(key);
            assert_eq!(node.engine().get(expected.view().key()).await.unwrap(), Some(expected));
        }
        assert!(node.engine().get(row(LOST_KEY, 0, None).view().key()).await.is_err());
        node.engine().scrub().await.unwrap();
        assert_eq!(node.warnings().len(), 1);
    });
}

fn files_under(path: PathBuf) -> Vec<PathBuf> {
    match fs::read_dir(&path) {
        Ok(entries) => entries.flat_map(|entry| files_under(entry.unwrap().path())).collect(),
        Err(_) => vec![path],
    }
}

#[test]
fn todays_formats_round_trip() {
    let rig = build();
    if let Some(out) = std::env::var_os("RINGKV_NEW_FIXTURE") {
        for (path, _) in rig.drive().files() {
            let copy = Path::new(&out).join(path.strip_prefix(DIR).unwrap());
            fs::create_dir_all(copy.parent().unwrap()).unwrap();
            fs::write(copy, rig.drive().export(&path)).unwrap();
        }
    }
    check(&rig);
}

#[test]
fn every_version_is_still_readable() {
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures");
    for root in ["v1", "v2"].map(|version| fixtures.join(version)) {
        let rig = Rig::new(1);
        for path in files_under(root.clone()) {
            rig.drive().import(
                Path::new(DIR).join(path.strip_prefix(&root).unwrap()),
                &fs::read(&path).unwrap(),
            );
        }
        assert!(["log", "val", "sst"].iter().all(|kind| !rig.files(kind).is_empty()));
        check(&rig);
    }
}
