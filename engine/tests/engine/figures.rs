//! Reads, writes and space, counted at a small scale with the real proportions.

use std::time::Duration;

use ringkv_engine::{Compaction, Options};
use ringkv_env::Core;

use crate::rig::{Node, Rig, noise, row};

const MEMORY_BYTES: usize = 16 << 20;

fn rig(compaction: Compaction) -> Rig {
    let mut rig = Rig::new(1);
    rig.options = Options { compaction, ..Options::with_memory(MEMORY_BYTES) };
    rig
}

/// Spreads keys over partitions.
fn key(number: usize) -> u32 {
    2 * number as u32 + 1
}

/// Writes without the model, which would keep every value.
async fn write(node: &Node, numbers: impl Iterator<Item = usize>, bytes: usize, together: usize) {
    let source = noise(&node.random, 1 << 20);
    for numbers in Vec::from_iter(numbers).chunks(together) {
        let began = node.env.now();
        let send = |&number| {
            let value = &source[node.random.within(0..=source.len() - bytes)..][..bytes];
            node.engine().write(&[row(key(number), node.tick(), Some(value)).view()]).unwrap()
        };
        for commit in Vec::from_iter(numbers.iter().map(send)) {
            commit.await.unwrap();
        }
        assert!(node.env.now() - began < Duration::from_secs(1), "a second without progress");
    }
}

/// Disk reads for each get of a key from `first` on, once the cache is warm.
async fn reads_per_get(node: &Node, first: usize, keys: usize, are_present: bool) -> f64 {
    const GETS: u64 = 4000;
    let mut before = 0;
    for get in 0..2 * GETS {
        if get == GETS {
            before = node.drive.counts().reads;
        }
        let probe = row(key(first + node.random.within(0..=keys - 1)), 0, None);
        assert_eq!(node.engine().get(probe.view().key()).await.unwrap().is_some(), are_present);
    }
    (node.drive.counts().reads - before) as f64 / GETS as f64
}

#[test]
fn gets_take_few_reads_with_twenty_times_more_data_than_memory() {
    for (bytes, together, reads_max) in [(10_000, 40, 1.2), (250, 1000, 2.2)] {
        let keys = 20 * MEMORY_BYTES / (bytes + 50);
        let rig = rig(Compaction::default());
        rig.run(async move |node| write(&node, 0..keys, bytes, together).await);
        let before = rig.drive().counts();
        rig.run(async move |node| {
            let start_bytes = node.drive.counts().bytes_read - before.bytes_read;
            node.idle(30).await;
            let present = reads_per_get(&node, 0, keys, true).await;
            let absent = reads_per_get(&node, keys, keys, false).await;
            let amplification = before.bytes_written as f64 / (keys * bytes) as f64;
            println!("{bytes} B: {present} reads, {absent} if absent; {amplification:.2} written; {start_bytes} B to start; {:?}", node.stats());
            assert!(present <= reads_max && absent <= 0.05);
            assert!(start_bytes < MEMORY_BYTES as u64);
        });
    }
}

#[test]
fn overwriting_large_rows_writes_little_and_settles_small() {
    const KEYS: usize = 6000;
    const BYTES: usize = 10_000;
    for (compaction, together) in
        [(Compaction::Tiered, 40), (Compaction::Tiered, 1), (Compaction::Leveled, 40)]
    {
        rig(compaction).run(async move |node| {
            write(&node, 0..KEYS, BYTES, together).await;
            let before = node.drive.counts().bytes_written;
            let mut peak = 0;
            for _ in 0..50 {
                let numbers = (0..KEYS / 10).map(|_| node.random.within(0..=KEYS - 1));
                write(&node, numbers, BYTES, together).await;
                peak = peak.max(node.drive.used_bytes());
            }
            node.idle(30).await;
            let per_live = |bytes: u64| bytes as f64 / (KEYS * BYTES) as f64;
            let amplification = per_live(node.drive.counts().bytes_written - before) / 5.0;
            let (peak, settled) = (per_live(peak), per_live(node.drive.used_bytes()));
            println!("{compaction:?} by {together}: {amplification:.2} written, space {peak:.2} then {settled:.2}");
            assert!(amplification <= 3.0 && settled <= 1.5 && peak <= 3.0);
        });
    }
}

#[test]
fn overwriting_a_few_large_rows_leaves_no_long_log() {
    rig(Compaction::default()).run(async |node| {
        write(&node, (0..350).map(|number| number % 10), 10_000, 10).await;
        node.idle(30).await;
        assert!(node.drive.used_bytes() < 1 << 20, "{}", node.drive.used_bytes());
    });
}

#[test]
fn deleting_large_rows_frees_their_space_unasked() {
    rig(Compaction::default()).run(async |node| {
        write(&node, 0..3000, 10_000, 40).await;
        for number in 0..2500 {
            node.delete(key(number)).await.unwrap();
        }
        node.idle(30).await;
        assert!(node.drive.used_bytes() < 500 * 10_000 * 2, "{}", node.drive.used_bytes());
    });
}

#[test]
fn leveled_compaction_keeps_fewer_runs_and_writes_more() {
    let [tiered, leveled] = [Compaction::Tiered, Compaction::Leveled].map(|compaction| {
        rig(compaction).run(async |node| {
            let mut runs = 0;
            for step in 0..20 {
                write(&node, step * 5000..(step + 1) * 5000, 250, 1000).await;
                node.idle(1).await;
                runs += node.stats().runs;
            }
            (runs, node.stats().disk_written_bytes)
        })
    });
    assert!(leveled.0 < tiered.0 && leveled.1 > tiered.1, "{leveled:?} {tiered:?}");
}

#[test]
fn compaction_needs_little_room_beside_its_inputs() {
    let mut rig = rig(Compaction::default());
    rig.options.table_bytes = 256 << 10;
    rig.run(async |node| {
        write(&node, 0..100_000, 250, 1000).await;
        node.flush().await;
        node.compact().await;
        write(&node, 100_000..150_000, 250, 1000).await;
        node.flush().await;
        node.idle(30).await;
        node.drive.set_capacity(node.drive.used_bytes() / 100 * 115);
        assert!(node.stats().runs > 1);
        node.compact().await;
        assert_eq!(node.stats().runs, 1);
    });
}

#[test]
fn repetitive_rows_are_compressed() {
    let rig = rig(Compaction::default());
    rig.run(async |node| {
        for number in 0..2000 {
            node.send(key(number), row(key(number), 1, Some(&b"ledger ".repeat(100))))
                .await
                .unwrap();
        }
        node.compact().await;
        node.close().await;
    });
    assert!(rig.drive().used_bytes() < 2000 * 700 / 4);
    rig.verify();
}
