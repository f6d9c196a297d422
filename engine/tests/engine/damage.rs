//! Bit rot and missing files give errors, and never a wrong or missing row.

use std::path::{Path, PathBuf};
use std::time::Duration;

use ringkv_engine::Error;
use ringkv_sim_world::{Call, Failure};

use crate::rig::{LARGE, Node, Rig, SMALL, files};

fn name(path: &Path) -> String {
    path.file_name().unwrap().to_str().unwrap().to_owned()
}

/// Requires the failed reads to name `file`, and gives their keys.
async fn lost_keys(node: &Node, file: &str) -> Vec<u32> {
    let failed = node.unreadable().await;
    for error in failed.values() {
        assert!(
            matches!(error, Error::Damaged { .. }) && error.to_string().contains(file),
            "{error}"
        );
    }
    failed.into_keys().collect()
}

/// Damage must outlast compaction and a power cut, and writes over it must be readable.
fn check_aftermath(rig: &Rig, file: &Path) -> Vec<u32> {
    let (file, again) = (name(file), name(file));
    let before = rig.run(async move |node| {
        let lost = lost_keys(&node, &file).await;
        node.compact().await;
        lost
    });
    rig.cut_power();
    rig.run(async move |node| {
        let lost = lost_keys(&node, &again).await;
        assert!(before.iter().all(|key| lost.contains(key)));
        assert!(lost.is_empty() || node.warnings().concat().contains(&again));
        assert!(!node.engine().is_empty());
        node.fill(lost.clone(), SMALL, 8).await;
        node.verify().await;
        lost
    })
}

#[test]
fn flipping_any_byte_gives_the_right_rows_or_a_named_error() {
    let rig = Rig::new(1);
    rig.run(async |node| {
        node.fill(0..12, SMALL, 12).await;
        node.put(12, 600).await.unwrap();
        node.flush().await;
        node.fill([1, 2], SMALL, 2).await;
        node.delete(3).await.unwrap();
        node.close().await;
    });
    let saved = rig.save();
    let mut harmed = std::collections::BTreeSet::new();
    for (path, length) in rig.drive().files() {
        rig.restore(&saved);
        let contents = rig.drive().export(&path);
        for offset in 0..length {
            rig.restore(&saved);
            rig.drive().flip_bit(&path, offset, (offset % 8) as u8);
            let file = name(&path);
            let lost = rig.run(async move |node| lost_keys(&node, &file).await);
            harmed.extend(path.extension().filter(|_| !lost.is_empty()).map(ToOwned::to_owned));
            if contents[offset as usize] != 0 && offset % 8 == 0 {
                check_aftermath(&rig, &path);
            }
        }
    }
    assert_eq!(Vec::from_iter(harmed), ["sst", "val"], "a log is mended by its parity");
}

fn closed_rig() -> Rig {
    let rig = Rig::new(1);
    rig.run(async |node| {
        node.populate().await;
        node.close().await;
    });
    rig
}

#[test]
fn any_one_missing_or_emptied_file_is_survived() {
    let rig = closed_rig();
    let saved = rig.save();
    let mut lost = 0;
    for (path, _) in rig.drive().files() {
        for is_removed in [true, false] {
            rig.restore(&saved);
            if is_removed {
                rig.drive().remove_file(&path)
            } else {
                rig.drive().import(&path, b"")
            }
            let keys = check_aftermath(&rig, &path);
            assert!(keys.is_empty() || path.extension().is_some(), "{path:?} has a twin");
            lost += keys.len();
        }
    }
    assert!(lost > 0);
}

#[test]
fn the_loss_of_both_manifests_or_both_layouts_stops_the_start() {
    for kind in ["manifest", "layout"] {
        let rig = closed_rig();
        let paths = rig.drive().files().into_iter().map(|(path, _)| path);
        paths
            .filter(|path| name(path).starts_with(kind))
            .for_each(|path| rig.drive().remove_file(path));
        let left = rig.drive().files();
        let message = rig.try_run(async |_| ()).unwrap().unwrap_err().to_string();
        assert!(message.contains(kind) && message.contains("both copies"), "{message}");
        assert_eq!(rig.drive().files(), left);
    }
}

/// A killed node whose log has 100 frames, one for each key, over `segments` files.
fn killed_rig(segments: usize) -> (Rig, Vec<PathBuf>) {
    let mut rig = Rig::new(1);
    rig.options.segment_bytes = 100 * 4096 / segments + 8192;
    rig.options.memtable_bytes = 1 << 20;
    rig.run(async |node| node.fill(0..100, SMALL, 1).await);
    let logs = rig.files("log");
    (rig, logs)
}

/// Harms two sectors of a frame, which is more than its parity can rebuild.
fn ruin(rig: &Rig, log: &Path, block: u64) {
    [40, 552].into_iter().for_each(|at| rig.drive().flip_bit(log, block * 4096 + at, 0));
}

#[test]
fn any_one_sector_of_the_last_write_before_a_crash_is_rebuilt() {
    let mut rig = Rig::new(1);
    (rig.options.segment_bytes, rig.options.memtable_bytes) = (1 << 16, 1 << 20);
    rig.run(async |node| node.put(0, 9000).await.unwrap());
    let (saved, log) = (rig.save(), rig.files("log").remove(0));
    for sector in (0..3 * 4096).step_by(512) {
        rig.restore(&saved);
        (0..512).for_each(|at| rig.drive().flip_bit(&log, sector + at, (at % 7) as u8));
        // After a flush the row is read from the log's file.
        rig.run(async |node| node.flush().await);
        rig.verify();
    }
}

#[test]
fn a_last_write_is_rebuilt_to_witness_the_loss_of_the_one_before() {
    let mut rig = Rig::new(1);
    (rig.options.segment_bytes, rig.options.memtable_bytes) = (1 << 16, 1 << 20);
    rig.run(async |node| {
        node.put(0, 2000).await.unwrap();
        node.put(1, 2000).await.unwrap();
    });
    let (saved, log) = (rig.save(), rig.files("log").remove(0));
    for in_last in [4096 + 8, 4096 + 600] {
        rig.restore(&saved);
        [600, 1200, in_last].into_iter().for_each(|at| rig.drive().flip_bit(&log, at, 0));
        let lost = check_aftermath(&rig, &log);
        assert!(lost.contains(&0) && !lost.contains(&1), "{lost:?}");
    }
}

#[test]
fn damage_in_mid_log_is_not_taken_for_a_torn_tail() {
    let (rig, logs) = killed_rig(1);
    ruin(&rig, &logs[0], 50);
    let lost = check_aftermath(&rig, &logs[0]);
    assert!(lost.contains(&50) && !lost.contains(&80));
}

#[test]
fn damage_to_the_end_of_an_earlier_segment_is_not_taken_for_a_torn_tail() {
    let (rig, logs) = killed_rig(2);
    ruin(&rig, &logs[0], 51);
    assert!(check_aftermath(&rig, &logs[0]).contains(&51));
}

#[test]
fn a_torn_tail_is_dropped_without_alarm() {
    let (rig, logs) = killed_rig(1);
    ruin(&rig, &logs[0], 99);
    rig.model.borrow_mut().remove(&99);
    rig.run(async |node| assert_eq!(node.read(99).await.unwrap(), None));
    rig.verify();
}

#[test]
fn damage_to_the_last_write_before_a_pause_is_not_taken_for_a_torn_tail() {
    let rig = Rig::new(1);
    rig.run(async |node| {
        node.fill(0..2, SMALL, 1).await;
        node.idle(2).await;
    });
    let log = rig.files("log").remove(0);
    ruin(&rig, &log, 1);
    assert!(check_aftermath(&rig, &log).contains(&1));
}

#[test]
fn a_missing_last_segment_is_not_taken_for_an_empty_one() {
    let (rig, logs) = killed_rig(1);
    rig.drive().remove_file(&logs[0]);
    rig.run(async move |node| assert!(lost_keys(&node, &name(&logs[0])).await.len() >= 100));
}

#[test]
fn a_bad_block_fails_only_the_reads_near_it_even_after_a_new_split() {
    let mut rig = Rig::new(1);
    rig.run(async |node| {
        node.fill((0..400).filter(|key| key % 4 != 0), SMALL, 20).await;
        node.compact().await;
        node.close().await;
    });
    let table = rig.files("sst").remove(2);
    rig.drive().flip_bit(&table, 100, 0);
    rig.run(async |node| node.compact().await);
    rig.shards = 3;
    assert!((1..=3).contains(&check_aftermath(&rig, &table).len()));
}

#[test]
fn collection_keeps_a_damaged_large_row_failing_and_moves_its_neighbours() {
    let rig = Rig::new(1);
    rig.run(async |node| {
        node.fill(0..5, LARGE, 5).await;
        node.flush().await;
        node.fill(2..5, SMALL, 3).await;
        node.close().await;
    });
    let segment = rig.files("log").remove(0);
    rig.drive().flip_bit(&segment, 1000, 0);
    assert_eq!(check_aftermath(&rig, &segment), [0]);
    rig.run(async |node| node.compact().await);
    rig.verify();
}

#[test]
fn the_scrub_finds_damage_that_no_read_has_touched() {
    let mut rig = Rig::new(1);
    rig.options.scrub_interval = Duration::from_secs(3600);
    rig.run(async |node| {
        node.populate().await;
        node.compact().await;
        node.idle(10).await;
        node.engine().scrub().await.unwrap();
        assert_eq!(node.warnings(), [""; 0]);
        let damaged = ["sst", "val"].map(|kind| files(&node.drive, kind).remove(0));
        damaged.iter().for_each(|path| node.drive.flip_bit(path, 100, 0));
        node.idle(3700).await;
        assert!(damaged.iter().all(|path| node.warnings().concat().contains(&name(path))));
    });
    rig.cut_power();
    rig.run(async |node| assert_eq!(node.warnings().len(), 2));
}

#[test]
fn a_slow_scrub_does_not_hold_on_to_collected_files() {
    let mut rig = Rig::new(1);
    rig.options.scrub_interval = Duration::from_secs(10);
    rig.options.scrub_bytes_per_second = 6000;
    rig.options.table_bytes = 1 << 20;
    rig.run(async |node| {
        node.fill(0..300, LARGE, 10).await;
        node.compact().await;
        node.idle(60).await;
        node.fill(0..300, SMALL, 10).await;
        node.compact().await;
        node.idle(15).await;
        assert!(node.drive.used_bytes() < 200 << 10, "{}", node.drive.used_bytes());
    });
}

#[test]
fn a_disk_that_fails_all_reads_for_a_while_is_not_written_off() {
    let rig = closed_rig();
    rig.run(async |node| {
        node.drive.fail_always(Call::Read, Failure::Lost);
        assert!(matches!(node.read(7).await, Err(Error::Io { .. })));
        assert!(node.engine().compact().await.is_err());
        node.idle(60).await;
        node.drive.heal();
        node.idle(10).await;
        node.compact().await;
    });
    rig.verify();
}
