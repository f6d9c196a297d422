//! The long run of the simulator. It goes on past a seed that fails, and names them all at the end.

use std::error::Error;
use std::panic::catch_unwind;
use std::sync::Mutex;
use std::thread;

use ringkv_sim::{Tally, run};

const SEEDS_PER_REPORT: u64 = 1_000;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> Result<(), Box<dyn Error>> {
    let bounds: Result<Vec<u64>, _> = std::env::args().skip(1).map(|text| text.parse()).collect();
    let Ok(&[first, end]) = bounds.as_deref() else {
        return Err("usage: ringkv-seeds FIRST END, which runs the seeds below END".into());
    };
    let (seeds, outcome) = (Mutex::new(first..end), Mutex::new((Tally::default(), Vec::new())));
    let next_seed = || seeds.lock().unwrap().next();
    let work = || {
        while let Some(seed) = next_seed() {
            let judged = catch_unwind(|| {
                let run = run(seed, None);
                run.verdict().map(|()| run)
            });
            let (tally, failed) = &mut *outcome.lock().unwrap();
            match judged.unwrap_or_else(|_| Err("it panicked".into())) {
                Ok(run) => tally.add(&run),
                Err(cause) => {
                    println!("seed {seed} failed: {cause}");
                    failed.push(seed);
                }
            }
            if (tally.seeds + failed.len() as u64).is_multiple_of(SEEDS_PER_REPORT) {
                println!("{} seeds have passed, and {} failed", tally.seeds, failed.len());
            }
        }
    };
    let cpus = thread::available_parallelism()?.get();
    thread::scope(|scope| (0..cpus).for_each(|_| drop(scope.spawn(work))));

    let (tally, failed) = outcome.into_inner()?;
    println!("{tally}");
    match failed.is_empty() {
        true => Ok(tally.verdict()?),
        false => Err(format!("these seeds failed: {failed:?}").into()),
    }
}
