//! Whole runs under the nemesis, and proof that their checker works.

use std::sync::Mutex;

use ringkv_env::PlantedBug;
use ringkv_sim::{Tally, check, for_seeds, is_replay, run};

const SEEDS: u64 = 400;

#[test]
fn histories_are_linearizable_and_replicas_converge() {
    let tally = Mutex::new(Tally::default());
    for_seeds(SEEDS, |seed| {
        let run = run(seed, None);
        run.verdict().unwrap_or_else(|cause| panic!("{cause}"));
        tally.lock().unwrap().add(&run);
    });
    let tally = tally.into_inner().unwrap();
    println!("{tally}");
    if !is_replay() {
        tally.verdict().unwrap();
    }
}

#[test]
fn a_seed_replays_identically_on_any_thread() {
    let hashes = for_seeds(20, |seed| {
        let first = run(seed, None);
        assert!(first == run(seed, None));
        assert!(
            first == std::thread::scope(|scope| scope.spawn(|| run(seed, None)).join().unwrap())
        );
        first.trace_hash
    });
    assert!(hashes.windows(2).all(|pair| pair[0] != pair[1]));
}

#[test]
fn a_run_frees_all_its_memory() {
    for_seeds(10, |seed| {
        // The first run also sets up what libraries keep for good.
        run(seed, None);
        assert_eq!(allocation_counter::measure(|| drop(run(seed, None))).bytes_current, 0);
    });
}

/// The seeds that pass without the bug must not all pass with it.
fn assert_caught(bug: PlantedBug) {
    let caught = |&seed: &u64| {
        let run = run(seed, Some(bug));
        check(&run.history).is_err() || run.recovery.is_err()
    };
    let seed = (0..SEEDS).find(caught).expect("the checker never noticed");
    println!("{bug:?} was first caught by seed {seed}");
}

#[test]
fn a_log_that_is_not_synced_is_caught() {
    assert_caught(PlantedBug::SkipLogSync);
}

#[test]
fn a_write_without_its_check_is_caught() {
    assert_caught(PlantedBug::SkipCheck);
}

#[test]
fn a_read_without_its_repair_is_caught() {
    assert_caught(PlantedBug::SkipReadRepair);
}

#[test]
fn a_repair_that_skips_deletes_is_caught() {
    assert_caught(PlantedBug::RepairSkipsDeletes);
}

#[test]
fn an_update_that_overlooks_the_one_before_is_caught() {
    assert_caught(PlantedBug::IgnorePendingUpdates);
}

#[test]
fn a_row_stored_before_its_index_entries_is_caught() {
    assert_caught(PlantedBug::RowBeforeEntries);
}

#[test]
fn a_move_that_trusts_one_source_is_caught() {
    assert_caught(PlantedBug::TrustOneSource);
}
