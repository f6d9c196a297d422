//! `import`, `export`, `backup` and `restore`, and what they share: pace, progress, checkpoints and retries.
//!
//! All work in waves of requests that run side by side. A checkpoint is taken between waves.

#![allow(clippy::disallowed_methods, reason = "a transfer keeps time by the real clock")]

mod backup;
mod columns;
mod delimited;
mod export;
mod import;
mod line;
mod repeats;
mod source;
mod store;
mod times;

use std::fs::{self, File};
use std::io::{self, Seek, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};
use ringkv_client::blocking::Client;
use ringkv_client::core::{Output, Request};
use ringkv_client::{Error, ErrorKind};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub(crate) use self::backup::{Backup, Restore, backup, restore};
pub(crate) use self::export::Export;
pub(crate) use self::export::export;
pub(crate) use self::import::Import;
pub(crate) use self::import::import;
use crate::output::note;

/// How long a wave may go without one request succeeding.
const STALL_MAX: Duration = Duration::from_secs(20);
const RETRY_PAUSE: Duration = Duration::from_millis(100);
/// Where standard error is no terminal.
const PROGRESS_LINE_EVERY: Duration = Duration::from_secs(10);

#[derive(Debug, clap::Args)]
struct Transfer {
    /// At most this many rows a second
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    rate: Option<u32>,
    /// Keep the progress in this file, and resume from it if it exists
    #[arg(long, value_name = "FILE")]
    checkpoint: Option<PathBuf>,
}

fn in_file(path: &Path) -> impl Fn(io::Error) -> Error {
    move |error| Error::invalid(format!("{path:?}: {error}"))
}

/// Opens a file to go on at `length`, dropping what came after the last checkpoint.
fn reopen(path: &Path, length: u64) -> Result<File, Error> {
    let open = || {
        let mut file =
            File::options().read(true).write(true).create(true).truncate(length == 0).open(path)?;
        if length > 0 {
            if file.metadata()?.len() < length {
                return Err(io::Error::other(
                    "it is shorter than the checkpoint says; remove that to start again",
                ));
            }
            file.set_len(length)?;
            file.seek(io::SeekFrom::End(0))?;
        }
        Ok(file)
    };
    open().map_err(in_file(path))
}

impl Transfer {
    /// A tenth of a second's worth keeps a limited transfer smooth.
    fn wave_rows(&self, most: usize) -> usize {
        self.rate.map_or(most, |rate| (rate as usize / 10).clamp(1, most))
    }

    /// `job` describes the work, so that a checkpoint of other work is not taken for its own.
    fn load<T: DeserializeOwned + Default>(&self, job: &str) -> Result<T, Error> {
        let Some(path) = self.checkpoint.as_deref().filter(|path| path.exists()) else {
            return Ok(T::default());
        };
        match serde_json::from_slice::<(String, T)>(&fs::read(path).map_err(in_file(path))?) {
            Ok((theirs, progress)) if theirs == job => Ok(progress),
            _ => Err(Error::invalid(format!(
                "{path:?} is not a checkpoint of this file, this cluster and these options; remove it, or name another"
            ))),
        }
    }

    /// Syncs `files` first, so that the checkpoint is never ahead of them.
    fn save<'a>(
        &self,
        job: &str,
        progress: &impl Serialize,
        mut files: impl Iterator<Item = &'a File>,
    ) -> Result<(), Error> {
        let Some(path) = &self.checkpoint else { return Ok(()) };
        let mut save = move || {
            files.try_for_each(File::sync_data)?;
            let draft =
                tempfile::NamedTempFile::new_in(std::path::absolute(path)?.with_file_name(""))?;
            draft.as_file().write_all(&serde_json::to_vec(&(job, progress))?)?;
            draft.as_file().sync_data()?;
            draft.persist(path).map(drop).map_err(io::Error::from)
        };
        save().map_err(in_file(path))
    }

    fn forget(&self) {
        self.checkpoint.iter().for_each(|path| _ = fs::remove_file(path));
    }
}

struct Progress {
    bar: ProgressBar,
    rate: Option<u32>,
    start: Instant,
    line_at: Instant,
    rows: u64,
}

impl Progress {
    fn new(doing: &'static str, rate: Option<u32>, rows_before: u64) -> Self {
        let style =
            ProgressStyle::with_template("{spinner} {prefix}: {human_pos} rows ({elapsed})");
        let bar = ProgressBar::no_length().with_prefix(doing).with_position(rows_before);
        let bar = bar
            .with_style(style.expect("the template is valid"))
            .with_finish(indicatif::ProgressFinish::AndClear);
        Self { bar, rate, start: Instant::now(), line_at: Instant::now(), rows: 0 }
    }

    /// Waits if the rate calls for it.
    fn advance(&mut self, rows: u64) {
        self.rows += rows;
        self.bar.inc(rows);
        if self.bar.is_hidden() && self.line_at.elapsed() > PROGRESS_LINE_EVERY {
            self.line_at = Instant::now();
            note(format_args!("{}: {} rows", self.bar.prefix(), self.bar.position()));
        }
        let due = self.rate.map_or(0.0, |rate| self.rows as f64 / f64::from(rate));
        std::thread::sleep(Duration::from_secs_f64(due).saturating_sub(self.start.elapsed()));
    }
}

/// Repeats the requests that are refused, and those of unknown outcome if they are `idempotent`.
fn run_wave(
    client: &Client,
    requests: &[Request<'_>],
    idempotent: bool,
) -> Result<Vec<Output>, Error> {
    let mut results = client.run_all(requests);
    let mut success_at = Instant::now();
    loop {
        let failed = results
            .iter()
            .enumerate()
            .filter_map(|(at, result)| Some((at, result.as_ref().err()?)));
        let is_final = |error: &Error| match error.kind() {
            ErrorKind::Refused => success_at.elapsed() > STALL_MAX,
            ErrorKind::Unknown => !idempotent || success_at.elapsed() > STALL_MAX,
            _ => true,
        };
        let failed: Vec<_> = failed
            .map(|(at, error)| if is_final(error) { Err(error.clone()) } else { Ok(at) })
            .collect::<Result<_, _>>()?;
        if failed.is_empty() {
            return results.into_iter().collect();
        }
        std::thread::sleep(RETRY_PAUSE);
        let again: Vec<_> = failed.iter().map(|&at| requests[at]).collect();
        for (at, result) in failed.into_iter().zip(client.run_all(&again)) {
            success_at = if result.is_ok() { Instant::now() } else { success_at };
            results[at] = result;
        }
    }
}
