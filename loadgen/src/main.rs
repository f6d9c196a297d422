//! A load generator that checks every answer, for ringkv and for servers of the Redis protocol.
//!
//! A run is a series of `stage`s. The `runner` moves a stage's requests through a protocol
//! `driver` and the `sockets`, on one thread. The `checker` judges each answer by its `value` and
//! the `history` of writes, and the `report` adds it all up, for `publish` to draw.

mod answer;
mod checker;
mod driver;
mod freezes;
mod history;
mod layout;
mod mix;
mod options;
mod publish;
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

use crate::driver::{Driver, Http, Native, Pipelined, Resp};
use crate::freezes::Watch;
use crate::options::{Command, CommandLine, Options, Rate, Target};
use crate::report::{Report, Summary};
use crate::runner::{Observers, Runner};
use crate::stage::{Pace, Stage};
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
    #[error("cannot write {path:?}: {cause}")]
    Write { path: PathBuf, cause: io::Error },
    #[error(transparent)]
    Io(#[from] io::Error),
}

fn main() -> ExitCode {
    let CommandLine { command, options } = CommandLine::parse();
    let outcome = match command {
        Some(Command::Compare(compare)) => publish::compare(&compare).map(|()| 0),
        None => run(&options.expect("without a command, --target is required")),
    };
    ExitCode::from(outcome.unwrap_or_else(|error| {
        eprintln!("ringkv-loadgen: {}", printable(&error.to_string()));
        if matches!(error, Error::Invalid(_)) { EXIT_INVALID } else { EXIT_INCOMPLETE }
    }))
}

fn run(options: &Options) -> Result<u8, Error> {
    options.validate().map_err(Error::Invalid)?;
    options.report.as_deref().map_or(Ok(()), publish::prepare)?;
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
        &Target::Http(address) => {
            run_stages(options, |_| Pipelined::new(Http::new(address), address, options.timeout))
        }
        &Target::Redis(address) => run_stages(options, |_| {
            Pipelined::new(Resp::new(options.wait_aof), address, options.timeout)
        }),
    }?;

    if options.json {
        writeln!(io::stdout(), "{}", report.to_json())?;
    } else {
        write!(io::stdout(), "{report}")?;
    }
    if let Some(directory) = &options.report {
        publish::report(directory, options, &report)?;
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

    let untimed = |runner: &mut Runner<D>, mut stage| runner.run(&mut stage, Observers::default());

    let probe = untimed(&mut runner, Stage::probe(options))?;
    if probe.errors > 0 {
        return Err(Error::Unreachable(first_error(&probe)));
    }
    let preload =
        options.preload.then(|| untimed(&mut runner, Stage::preload(options))).transpose()?;
    if let Some(summary @ Summary { keys_left: Some(keys_left @ 1..), .. }) = &preload {
        return Err(Error::Preload { keys_left: *keys_left, cause: first_error(summary) });
    }
    let steps = run_steps(&mut runner, options, trace)?;
    let verify =
        options.verify.then(|| untimed(&mut runner, Stage::verify(options))).transpose()?;
    Ok(Report::new(steps, preload, verify))
}

/// The steps share one sequence of requests, so that none finds its keys cached by the last.
fn run_steps<D: Driver>(
    runner: &mut Runner<D>,
    options: &Options,
    mut trace: Option<Trace>,
) -> io::Result<Vec<Summary>> {
    let watch = (options.freezes || options.report.is_some()).then(|| Watch::start(runner.clock));
    let (mut stage, mut steps, mut peak) = (Stage::timed(options), Vec::new(), 0.0);
    for step in options.steps() {
        let rate = match step {
            Rate::Peak => None,
            Rate::PerSecond(rate) => Some(rate),
            Rate::ShareOfPeak(share) => Some(f64::max(share * peak, 1.0) as u64),
        };
        stage.pace = Pace::new(options, rate);
        let observers = Observers { trace: trace.as_mut(), watch: watch.as_ref() };
        let summary = runner.run(&mut stage, observers)?;
        if step == Rate::Peak {
            peak = summary.ops_per_second;
        }
        steps.push(summary);
    }
    trace.map_or(Ok(()), Trace::finish)?;
    Ok(steps)
}
