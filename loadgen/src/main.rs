//! A load generator that checks every answer, for ringkv and for servers of the Redis protocol.
//!
//! A run is a series of `stage`s. The `runner` moves a stage's requests through a protocol
//! `driver` and the `sockets`, on one thread. The `checker` judges each answer by its `value` and
//! the `history` of writes, and the `report` adds it all up.

mod checker;
mod driver;
mod history;
mod layout;
mod mix;
mod options;
mod report;
mod runner;
mod sockets;
mod stage;
mod trace;
mod value;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use ringkv_client::printable;

use crate::driver::{Driver, Native, Redis};
use crate::options::{Options, Target};
use crate::report::{Report, Summary};
use crate::runner::Runner;
use crate::stage::Stage;
use crate::trace::Trace;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const EXIT_BAD_DATA: u8 = 1;
const EXIT_INVALID: u8 = 2;
const EXIT_INCOMPLETE: u8 = 3;

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error("{0}")]
    Invalid(String),
    #[error("the target does not serve reads: {0}")]
    Unreachable(String),
    #[error("the preload stopped making progress with {keys_left} keys left: {cause}")]
    Preload { keys_left: u64, cause: String },
    #[error(
        "io_uring is not available ({0}); it needs Linux 6.1 or later, kernel.io_uring_disabled=0, and in a container a seccomp profile that allows it"
    )]
    NoRing(io::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
}

fn main() -> ExitCode {
    let options = Options::parse();
    ExitCode::from(run(&options).unwrap_or_else(|error| {
        eprintln!("ringkv-loadgen: {}", printable(&error.to_string()));
        if matches!(error, Error::Invalid(_)) { EXIT_INVALID } else { EXIT_INCOMPLETE }
    }))
}

fn run(options: &Options) -> Result<u8, Error> {
    options.validate().map_err(Error::Invalid)?;
    let report = match &options.target {
        Target::Ringkv(seeds) => {
            let credentials = ringkv_client::Credentials::load(
                options.token_file.as_deref(),
                options.ca_file.as_deref(),
            )
            .map_err(|error| Error::Invalid(error.to_string()))?;
            run_stages(options, |lane| {
                Native::new(seeds.clone(), credentials.clone(), lane, options)
            })
        }
        Target::Redis(address) => run_stages(options, |_| Redis::new(*address, options.timeout)),
    }?;

    if options.json {
        writeln!(io::stdout(), "{}", serde_json::to_string(&report).map_err(io::Error::from)?)?;
    } else {
        write!(io::stdout(), "{report}")?;
    }
    Ok(if report.found_bad_data() {
        EXIT_BAD_DATA
    } else if report.is_incomplete() {
        EXIT_INCOMPLETE
    } else {
        0
    })
}

fn run_stages<D: Driver>(options: &Options, driver: impl Fn(u64) -> D) -> Result<Report, Error> {
    let mut runner = Runner::new(options, (0..options.connections.into()).map(driver))?;
    let create = |path: &PathBuf| {
        Trace::create(path).map_err(|error| Error::Invalid(format!("--trace {path:?}: {error}")))
    };
    let trace = options.trace.as_ref().map(create).transpose()?;
    let first_error = |summary: &Summary| summary.first_errors.first().cloned().unwrap_or_default();

    let probe = runner.run(Stage::probe(options), None)?;
    if probe.errors > 0 {
        return Err(Error::Unreachable(first_error(&probe)));
    }
    let preload = options.preload.then(|| runner.run(Stage::preload(options), None)).transpose()?;
    if let Some(summary @ Summary { keys_left: Some(keys_left @ 1..), .. }) = &preload {
        return Err(Error::Preload { keys_left: *keys_left, cause: first_error(summary) });
    }
    let timed = runner.run(Stage::timed(options), trace)?;
    let verify = options.verify.then(|| runner.run(Stage::verify(options), None)).transpose()?;
    Ok(Report::new(timed, preload, verify))
}
