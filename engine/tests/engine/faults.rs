//! Ways in which the storage of other databases has failed.

use std::time::Duration;

use ringkv_engine::{Compaction, Error, Options, SyncMode};
use ringkv_env::Core;
use ringkv_sim_world::{Call, Failure};

use crate::rig::{LARGE, Node, Rig, SMALL, files, seeds};

#[test]
fn every_acknowledged_write_survives_a_power_cut() {
    for seed in seeds(10) {
        let rig = Rig::new(seed);
        rig.run(async move |node| node.fill(0..50 + seed as u32 % 50, SMALL, 3).await);
        rig.cut_power();
        rig.verify();
    }
}

#[test]
fn a_failed_or_short_log_write_fails_its_batch_and_retires_the_file() {
    for (seed, failure) in
        seeds(9).zip([Failure::Lost, Failure::Landed, Failure::Short].into_iter().cycle())
    {
        let rig = Rig::new(seed);
        rig.run(async move |node| {
            node.put(0, SMALL).await.unwrap();
            node.idle(1).await;
            let segment = files(&node.drive, "log").remove(0);
            node.drive.fail(Call::Write, 1, failure);
            for put in [node.put(1, LARGE), node.put(2, LARGE)] {
                let message = put.await.unwrap_err().to_string();
                assert!(message.contains(segment.to_str().unwrap()), "{message}");
            }
            let before = node.drive.export(&segment);
            node.fill(3..5, SMALL, 1).await;
            assert_eq!(node.drive.export(&segment), before);
        });
        rig.cut_power();
        rig.verify();
    }
}

#[test]
fn rows_whose_periodic_sync_failed_are_flushed_from_memory() {
    for seed in seeds(10) {
        let mut rig = Rig::new(seed);
        rig.options.sync = SyncMode::Periodic;
        rig.run(async |node| {
            node.put(0, SMALL).await.unwrap();
            node.idle(1).await;
            node.drive.fail(Call::Sync, 1, Failure::Lost);
            node.fill(1..4, LARGE, 3).await;
            node.idle(1).await;
            assert_eq!(node.drive.counts().failures, 1);
        });
        rig.cut_power();
        rig.verify();
    }
}

#[test]
fn a_recycled_segment_does_not_replay_its_earlier_life() {
    let rig = Rig::new(1);
    let marker = [0xa5; 100];
    rig.run(async move |node| {
        // The row is in the last frame of its segment, which a new life overwrites last.
        node.fill(2..5, SMALL, 1).await;
        node.send(1, crate::rig::row(1, 5, Some(&marker))).await.unwrap();
        let first = files(&node.drive, "log").remove(0);
        node.engine().retire(|table| table.0 == 1, |_| false);
        node.model.borrow_mut().retain(|key, _| key % 2 == 0);
        node.flush().await;
        let is_reused = |path| {
            path != first && node.drive.export(path).windows(100).any(|bytes| bytes == marker)
        };
        for _ in 0..20 {
            if files(&node.drive, "log").into_iter().any(&is_reused) {
                return node.fill([2; 3], SMALL, 1).await;
            }
            node.put(2, SMALL).await.unwrap();
            node.env.sleep(Duration::from_millis(50)).await;
        }
        panic!("the first segment was never recycled");
    });
    rig.cut_power();
    rig.run(async |node| assert_eq!(node.read(1).await.unwrap(), None));
    rig.verify();
}

#[test]
fn a_manifest_that_landed_but_failed_survives_two_crashes() {
    for call in 1..40 {
        let rig = Rig::new(call);
        rig.run(async move |node| {
            node.populate().await;
            node.drive.fail(Call::Directory, call, Failure::Landed);
            let _ = node.engine().compact().await;
        });
        rig.cut_power();
        rig.drive().cut_power_at_call(10 + call);
        rig.try_run(async |node| node.idle(1).await);
        rig.cut_power();
        rig.verify();
    }
}

#[test]
fn a_short_table_write_is_retried_and_the_log_is_kept_meanwhile() {
    for restarts in [false, true] {
        let rig = Rig::new(1);
        rig.run(async move |node| {
            node.fill(0..40, SMALL, 20).await;
            node.idle(1).await;
            node.drive.fail_always(Call::Write, Failure::Short);
            assert!(node.engine().flush().await.unwrap_err().to_string().contains(".sst"));
            assert!(node.warnings().concat().contains("flushing failed"));
            node.verify().await;
            if !restarts {
                node.drive.heal();
                node.idle(2).await;
                assert_eq!((node.stats().memtable_bytes, node.warnings()), (0, vec![]));
            }
        });
        rig.cut_power();
        rig.verify();
    }
}

/// Writes until the disk is full. Gives how many writes were made after the first warning.
async fn fill_the_disk(node: &Node, bytes: usize) -> u32 {
    let mut warned = 0;
    for first in (0..).step_by(10) {
        for put in Vec::from_iter((first..first + 10).map(|key| node.put(key, bytes))) {
            match put.await {
                Ok(()) => warned += u32::from(node.warnings().concat().contains("nearly full")),
                Err(Error::DiskFull(_)) => return warned,
                Err(other) => panic!("{other}"),
            }
        }
    }
    unreachable!()
}

#[test]
fn a_full_disk_refuses_writes_serves_reads_restarts_and_resumes() {
    for bytes in [400, LARGE] {
        let mut rig = Rig::new(1);
        rig.options.table_bytes = 64 << 10;
        rig.drive().set_capacity(5 << 20);
        rig.drive().import("/other", &[0; 1 << 20]);
        rig.run(async move |node| {
            assert!(fill_the_disk(&node, bytes).await > 50);
            assert!(node.model.borrow().len() * bytes > 2 << 20, "half of the 4 MiB holds values");
            node.verify().await;
        });
        rig.cut_power();
        rig.drive().set_capacity(rig.drive().used_bytes() - (64 << 10));
        rig.run(async move |node| {
            let message = node.put(1, bytes).await.unwrap_err().to_string();
            assert!(message.contains("is full") && node.warnings().contains(&message), "{message}");
            node.verify().await;
            node.idle(30).await;
            node.drive.remove_file("/other");
            node.idle(2).await;
            node.fill(0..100, bytes, 10).await;
        });
        rig.run(async |node| node.verify().await);
    }
}

#[test]
fn a_disk_that_others_fill_without_warning_loses_nothing() {
    for seed in seeds(5) {
        let rig = Rig::new(seed);
        rig.run(async |node| {
            node.populate().await;
            node.drive.set_capacity(0);
            fill_the_disk(&node, LARGE).await;
            node.verify().await;
            node.drive.set_capacity(1 << 30);
            node.idle(2).await;
            node.populate().await;
            node.drive.set_capacity(0);
            node.close().await;
        });
        rig.drive().set_capacity(1 << 30);
        rig.verify();
    }
}

#[test]
fn compaction_debt_slows_writers_and_bounds_files_and_memory() {
    for compaction in [Compaction::Tiered, Compaction::Leveled] {
        let mut rig = Rig::new(1);
        rig.options =
            Options { compaction, batch_bytes: 16 << 10, table_bytes: 32 << 10, ..Options::tiny() };
        for _life in 0..2 {
            rig.drive().set_latency(Duration::from_millis(2)..=Duration::from_millis(5));
            let most_runs = rig.run(async |node| {
                let mut most_runs = 0;
                for _ in 0..200 {
                    let began = node.env.now();
                    node.fill((0..60).map(|_| node.random.within(0..=9999) as u32), SMALL, 60)
                        .await;
                    assert!(node.env.now() - began < Duration::from_secs(1));
                    let stats = node.stats();
                    assert!(stats.memtable_bytes < 80 << 10 && stats.runs <= 60, "{stats:?}");
                    assert!(node.drive.files().len() < 300);
                    most_runs = most_runs.max(stats.runs);
                }
                most_runs
            });
            assert!(most_runs > 26, "the disk is too fast to build up debt: {most_runs} runs");
        }
        rig.cut_power();
        rig.verify();
    }
}
