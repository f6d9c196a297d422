//! Which seeds a test runs, and how a failure can be run again.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::{env, thread};

/// Runs this seed alone.
const SEED: &str = "RINGKV_SIM_SEED";
/// Runs this many times the usual number of seeds.
const SCALE: &str = "RINGKV_SIM_SCALE";

fn setting(name: &str) -> Option<u64> {
    let text = env::var(name).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("{name} must be a whole number, not {text:?}")))
}

/// One seed cannot be expected to reach all that a test's seeds do together.
pub fn is_replay() -> bool {
    setting(SEED).is_some()
}

/// Runs `test` with the seeds below `count`, on all CPUs, and gives the results in their order.
pub fn for_seeds<T: Send>(count: u64, test: impl Fn(u64) -> T + Sync) -> Vec<T> {
    if let Some(seed) = setting(SEED) {
        return vec![test(seed)];
    }
    let end = count * setting(SCALE).unwrap_or(1).max(1);
    let next = AtomicU64::new(0);
    let work = || {
        let seeds = std::iter::repeat_with(|| next.fetch_add(1, Relaxed));
        let results = seeds.take_while(|&seed| seed < end).map(|seed| {
            let result = catch_unwind(AssertUnwindSafe(|| test(seed)));
            (seed, result.inspect_err(|_| next.store(end, Relaxed)).ok())
        });
        results.collect::<Vec<_>>()
    };
    let mut results: Vec<_> = thread::scope(|scope| {
        let cpus = thread::available_parallelism().map_or(1, usize::from);
        let workers: Vec<_> = (0..cpus).map(|_| scope.spawn(work)).collect();
        workers.into_iter().flat_map(|worker| worker.join().expect("panics are caught")).collect()
    });
    results.sort_by_key(|result| result.0);

    let name = thread::current().name().unwrap_or_default().to_owned();
    let replay = |seed| format!("{SEED}={seed} cargo test -p ringkv-sim -- --exact {name}");
    let unwrap = |(seed, result): (u64, Option<T>)| {
        result.unwrap_or_else(|| panic!("seed {seed} failed; replay it with\n  {}", replay(seed)))
    };
    results.into_iter().map(unwrap).collect()
}
