//! `backup` and `restore`. Both go part by part, several at a time, so any machine can do any part
//! and a second run does only what is left.

mod files;
mod restore;
mod save;

use std::path::Path;
use std::str::FromStr;
use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use ringkv_client::Error;

use self::files::{Coverage, Manifest, Part};
pub(crate) use self::restore::{Restore, restore};
pub(crate) use self::save::{Backup, backup};
use super::Progress;
use crate::output::note;

const WORKERS: usize = 4;
const POISONED: &str = "a panic ends the program";

/// One of several machines' equal shares of the parts, counted from 1.
#[derive(Clone, Copy, Debug)]
struct Share {
    number: u32,
    of: u32,
}

impl FromStr for Share {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parsed =
            text.split_once('/').and_then(|(number, of)| number.parse().ok().zip(of.parse().ok()));
        let share = parsed
            .map(|(number, of)| Self { number, of })
            .filter(|it| (1..=it.of).contains(&it.number));
        share.ok_or("give one of several shares, from 1/4 to 4/4 for four machines")
    }
}

impl Share {
    fn parts(self, manifest: &Manifest) -> Vec<Part<'_>> {
        manifest.all_parts().filter(|part| part.number % self.of + 1 == self.number).collect()
    }
}

/// Stops taking up parts after an error. `work` reports the rows that it has dealt with, and waits
/// there if the rate calls for it. Gives the rows in all.
fn in_parallel(
    parts: &[Part<'_>],
    progress: Progress,
    work: impl Fn(Part<'_>, &dyn Fn(usize)) -> Result<(), Error> + Sync,
) -> Result<u64, Error> {
    let (left, progress) = (Mutex::new(parts.iter()), Mutex::new(progress));
    let next = || left.lock().expect(POISONED).next().copied();
    let advance = |rows| progress.lock().expect(POISONED).advance(rows as u64);
    let worker = || {
        let worked = std::iter::from_fn(next).try_for_each(|part| work(part, &advance));
        worked.inspect_err(|_| *left.lock().expect(POISONED) = [].iter())
    };
    std::thread::scope(|scope| {
        let workers = [(); WORKERS].map(|()| scope.spawn(worker));
        workers.into_iter().try_for_each(|worker| worker.join().expect(POISONED))
    })?;
    Ok(progress.into_inner().expect(POISONED).rows)
}

/// What a backup is sure to hold.
struct Contents {
    rows: u64,
    /// All writes that were acknowledged before this time.
    as_of: String,
    has_all_replicas: bool,
}

/// Reads every byte of `parts`.
fn verify(dir: &Path, manifest: &Manifest, parts: &[Part<'_>]) -> Result<Contents, Error> {
    let least = Mutex::new(Coverage { until: manifest.began, has_all_replicas: true });
    let rows = in_parallel(parts, Progress::new("verifying", None, 0), |part, advance| {
        let own = part.read(dir, |rows| {
            advance(rows.len());
            Ok(())
        })?;
        let mut least = least.lock().expect(POISONED);
        least.until = least.until.min(own.until);
        least.has_all_replicas &= own.has_all_replicas;
        Ok(())
    })?;
    let Coverage { until, has_all_replicas } = least.into_inner().expect(POISONED);
    if !has_all_replicas {
        note(
            "warning: a node was down during this backup, so it may lack writes that were acknowledged below a quorum",
        );
    }
    let as_of =
        humantime::format_rfc3339_seconds(SystemTime::UNIX_EPOCH + Duration::from_micros(until.0));
    Ok(Contents { rows, as_of: as_of.to_string(), has_all_replicas })
}
