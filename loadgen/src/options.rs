//! The command line.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;
use clap::{Parser, ValueEnum, value_parser};
use ringkv_client::Level;
use ringkv_client::limits::VALUE_BYTES_MAX;
use ringkv_client::system::resolve;

use crate::value::VALUE_BYTES_MIN;

pub(crate) const KEYS_MAX: u64 = 1_000_000_000;
const CONNECTIONS_MAX: i64 = 10_000;
const RATE_MAX: u64 = 100_000_000;
const IN_FLIGHT_MAX: u64 = 1 << 20;
const IN_FLIGHT_BYTES_MAX: u64 = 2 << 30;
const DURATION_MAX: Duration = Duration::from_hours(30 * 24);

/// Loads ringkv or a Redis-protocol server, and checks every value that it reads.
///
/// It overwrites the keys key:000000000000 and up. Exit status: 0 done, 1 wrong values or lost
/// writes, 2 invalid options, 3 the target could not be reached, preloaded or verified.
#[derive(Debug, Parser)]
#[command(name = "ringkv-loadgen", version)]
pub(crate) struct Options {
    /// ringkv://ADDR[,ADDR] or redis://ADDR
    #[arg(long, value_parser = target)]
    pub(crate) target: Target,
    #[arg(long, value_enum, default_value = "blob")]
    workload: Workload,
    /// How many distinct keys there are
    #[arg(long, default_value_t = 100_000, value_parser = value_parser!(u64).range(1..=KEYS_MAX))]
    pub(crate) keys: u64,
    /// The size of each value written, as 100 or 10KiB
    #[arg(long, value_name = "BYTES", default_value = "10KiB", value_parser = value_size)]
    pub(crate) value_size: usize,
    /// The share of requests that are reads
    #[arg(long, value_name = "FRACTION", default_value = "0.909", value_parser = fraction)]
    pub(crate) reads: f64,
    /// How keys are chosen
    #[arg(long, value_enum, default_value = "uniform")]
    pub(crate) distribution: Distribution,
    /// Write every key once before the timed run
    #[arg(long)]
    pub(crate) preload: bool,
    /// Read every key after the timed run, and count acknowledged writes that were lost
    #[arg(long)]
    pub(crate) verify: bool,
    /// Aim the timed run's reads at keys that are never written
    #[arg(long)]
    pub(crate) absent: bool,
    /// Run open-loop at this rate, and time each request from when it was due
    #[arg(long, value_name = "PER_SECOND", value_parser = value_parser!(u64).range(1..=RATE_MAX))]
    pub(crate) rate: Option<u64>,
    /// Connections to the server; for ringkv, to each shard of each node
    #[arg(long, default_value_t = 4, value_parser = value_parser!(u32).range(1..=CONNECTIONS_MAX))]
    pub(crate) connections: u32,
    /// Without --rate, connections x pipeline requests are kept in flight
    #[arg(long, default_value_t = 16, value_parser = value_parser!(u32).range(1..))]
    pub(crate) pipeline: u32,
    /// The length of the timed run; 0s leaves only --preload and --verify
    #[arg(long, default_value = "30s", value_parser = duration)]
    pub(crate) duration: Duration,
    /// How long a request may take
    #[arg(long, default_value = "5s", value_parser = duration)]
    pub(crate) timeout: Duration,
    /// one, quorum, all, sloppy-quorum or a number of replicas (ringkv only) [default: the table's own]
    #[arg(long, value_name = "LEVEL")]
    pub(crate) consistency: Option<Level>,
    /// Decides the sequence of keys, reads and writes
    #[arg(long, default_value_t = 0)]
    pub(crate) seed: u64,
    /// Write each timed request's start, latency and success to this CSV file
    #[arg(long, value_name = "FILE")]
    pub(crate) trace: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    pub(crate) json: bool,
}

#[derive(Clone, Debug)]
pub(crate) enum Target {
    Ringkv(Vec<SocketAddr>),
    Redis(SocketAddr),
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Workload {
    /// Gets and puts of opaque values
    Blob,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
pub(crate) enum Distribution {
    Uniform,
    /// A few hot keys and a long tail, with exponent 0.99
    Zipf,
}

impl Options {
    /// Checks what depends on more than one option.
    pub(crate) fn validate(&self) -> Result<(), String> {
        let in_flight = u64::from(self.connections) * u64::from(self.pipeline);
        let in_flight_max = IN_FLIGHT_MAX.min(IN_FLIGHT_BYTES_MAX / self.value_size as u64);
        if in_flight > in_flight_max {
            return Err(format!(
                "--connections x --pipeline is {in_flight}, and with this --value-size the limit is {in_flight_max}; lower one of them"
            ));
        }
        if matches!(self.target, Target::Redis(_)) && self.consistency.is_some() {
            return Err("--consistency means nothing to a redis:// target; leave it out".into());
        }
        if self.timeout.is_zero() {
            return Err("--timeout must be above zero".into());
        }
        Ok(())
    }
}

fn target(text: &str) -> Result<Target, String> {
    let addresses = |list| resolve(list).map_err(|error| error.to_string());
    match text.split_once("://") {
        Some(("ringkv", list)) => addresses(list).map(Target::Ringkv),
        // The first is IPv4 if any is, which for `localhost` is where servers listen by default.
        Some(("redis", one)) if !one.contains(',') => {
            let first = addresses(one)?.first().copied();
            first.map(Target::Redis).ok_or_else(|| "the host has no address".into())
        }
        _ => Err("use ringkv://HOST:PORT[,HOST:PORT] or redis://HOST:PORT".into()),
    }
}

fn value_size(text: &str) -> Result<usize, String> {
    match usize::try_from(text.parse::<ByteSize>()?.as_u64()) {
        Ok(bytes @ VALUE_BYTES_MIN..=VALUE_BYTES_MAX) => Ok(bytes),
        _ => Err(format!("use {VALUE_BYTES_MIN} bytes (enough for a value to be checked) to 4MiB")),
    }
}

fn fraction(text: &str) -> Result<f64, String> {
    let share = text.parse().ok().filter(|share| (0.0..=1.0).contains(share));
    share.ok_or_else(|| "use a number from 0 to 1".into())
}

fn duration(text: &str) -> Result<Duration, String> {
    match humantime::parse_duration(text) {
        Ok(duration) if duration <= DURATION_MAX => Ok(duration),
        Ok(_) => Err("the limit is 30 days".into()),
        Err(error) => Err(error.to_string()),
    }
}
