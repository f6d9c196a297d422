//! The command line.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;
use clap::{Args, Parser, Subcommand, ValueEnum, value_parser};
use ringkv_client::Level;
use ringkv_client::limits::VALUE_BYTES_MAX;
use ringkv_client::system::resolve;

use crate::value::VALUE_BYTES_MIN;

pub(crate) const KEYS_MAX: u64 = 1_000_000_000;
const CONNECTIONS_MAX: i64 = 10_000;
const RATE_MAX: u64 = 100_000_000;
const REPORT_SHARES: [f64; 5] = [0.1, 0.25, 0.5, 0.75, 0.9];
const PERCENT_MAX: f64 = 1000.0;
const IN_FLIGHT_MAX: u64 = 1 << 20;
const IN_FLIGHT_BYTES_MAX: u64 = 2 << 30;
const DURATION_MAX: Duration = Duration::from_hours(30 * 24);

/// Loads ringkv or a Redis-protocol server, and checks every value that it reads.
///
/// It overwrites the keys key:000000000000 and up. Exit status: 0 done, 1 wrong values or lost
/// writes, 2 invalid options, 3 the target could not be reached, preloaded or verified.
#[derive(Debug, Parser)]
#[command(name = "ringkv-loadgen", version, args_conflicts_with_subcommands = true)]
#[command(arg_required_else_help = true)]
pub(crate) struct CommandLine {
    #[command(subcommand)]
    pub(crate) command: Option<Command>,
    #[command(flatten)]
    pub(crate) options: Option<Options>,
}

#[derive(Debug, Subcommand)]
pub(crate) enum Command {
    /// Draw the saved runs of several systems in the same two plots
    Compare(Compare),
}

#[derive(Debug, Args)]
pub(crate) struct Compare {
    /// A directory that --report wrote, or its latency.hlog. Runs of one name are pooled
    #[arg(required = true, value_name = "NAME=RUN", value_parser = named_run)]
    pub(crate) runs: Vec<(String, PathBuf)>,
    /// Where to write the plots
    #[arg(long, value_name = "DIR")]
    pub(crate) into: PathBuf,
    /// The step to show by percentile [default: the first of the first run]
    #[arg(long, value_name = "PER_SECOND")]
    pub(crate) rate: Option<u64>,
    /// The heading of the plots
    #[arg(long, value_name = "TEXT")]
    pub(crate) title: Option<String>,
}

#[derive(Debug, Args)]
pub(crate) struct Options {
    /// ringkv://ADDR[,ADDR], http://ADDR (ringkv's HTTP port) or redis://ADDR
    #[arg(long, value_parser = target)]
    pub(crate) target: Target,
    /// A file with the token for a secure cluster [default: the token in RINGKV_TOKEN]
    #[arg(long, value_name = "FILE")]
    pub(crate) token_file: Option<PathBuf>,
    /// The CA of a secure cluster [default: RINGKV_CA_FILE]
    #[arg(long, value_name = "FILE")]
    pub(crate) ca_file: Option<PathBuf>,
    #[arg(long, value_enum, default_value = "blob")]
    pub(crate) workload: Workload,
    /// How many distinct keys there are
    #[arg(long, default_value_t = 100_000, value_parser = value_parser!(u64).range(1..=KEYS_MAX))]
    pub(crate) keys: u64,
    /// The size of each value written, as 100 or 10KiB [ledger: 250; YCSB: 1000]
    #[arg(long, value_name = "BYTES", default_value = "10KiB", value_parser = value_size)]
    #[arg(default_value_ifs = by_workload(["250", "1000", "1000", "1000", "1000", "1000", "1000"]))]
    pub(crate) value_size: usize,
    /// The share of requests that are reads [ledger: 0; YCSB: its own]
    #[arg(long, value_name = "FRACTION", default_value = "0.909", value_parser = fraction)]
    #[arg(default_value_ifs = by_workload(["0", "0.5", "0.95", "1", "0.95", "0.95", "1"]))]
    pub(crate) reads: f64,
    /// How keys are chosen [YCSB: zipf]
    #[arg(long, value_enum, default_value = "uniform")]
    #[arg(default_value_ifs = by_workload(["uniform", "zipf", "zipf", "zipf", "zipf", "zipf", "zipf"]))]
    pub(crate) distribution: Distribution,
    /// The ledger's partitions
    #[arg(long, default_value_t = 1000, value_parser = value_parser!(u64).range(1..=KEYS_MAX))]
    pub(crate) customers: u64,
    /// How many terms the ledger's rows are indexed under; 0 is no index
    #[arg(long, default_value_t = 1000)]
    pub(crate) isins: u64,
    /// The share of the ledger's rows that have the first of those terms
    #[arg(long, value_name = "FRACTION", default_value = "0", value_parser = fraction)]
    pub(crate) hot_isin: f64,
    /// Write every key once before the timed run
    #[arg(long)]
    pub(crate) preload: bool,
    /// Read every key after the timed run, and count acknowledged writes that were lost
    #[arg(long)]
    pub(crate) verify: bool,
    /// Aim the timed run's reads at keys that are never written
    #[arg(long)]
    pub(crate) absent: bool,
    /// Run open-loop at each of these rates in turn, as 5000,10000 or as 50%,90% of the peak, and
    /// time each request from when it was due [with --report: 10%,25%,50%,75%,90%]
    #[arg(long, value_name = "PER_SECOND", value_delimiter = ',', value_parser = rate)]
    pub(crate) rate: Vec<Rate>,
    /// Connections to the server; for ringkv, to each shard of each node
    #[arg(long, default_value_t = 4, value_parser = value_parser!(u32).range(1..=CONNECTIONS_MAX))]
    pub(crate) connections: u32,
    /// Without --rate, connections x pipeline requests are kept in flight
    #[arg(long, default_value_t = 16, value_parser = value_parser!(u32).range(1..))]
    pub(crate) pipeline: u32,
    /// The length of the timed run, or of each of its steps; 0s leaves only --preload and --verify
    #[arg(long, default_value = "30s", value_parser = duration)]
    pub(crate) duration: Duration,
    /// How long a request may take
    #[arg(long, default_value = "5s", value_parser = duration)]
    pub(crate) timeout: Duration,
    /// A level as `ringkv put` takes it (not for redis://) [default: the table's own]
    #[arg(long, value_name = "LEVEL")]
    pub(crate) consistency: Option<Level>,
    /// Follow each batch of writes with WAIT and WAITAOF 1 REPLICAS, and time them to the end (redis:// only)
    #[arg(long, value_name = "REPLICAS")]
    pub(crate) wait_aof: Option<u8>,
    /// Decides the sequence of keys, reads and writes
    #[arg(long, default_value_t = 0)]
    pub(crate) seed: u64,
    /// Write each timed request's start, latency and success to this CSV file
    #[arg(long, value_name = "FILE")]
    pub(crate) trace: Option<PathBuf>,
    /// Also give the latency of the requests that overlap no freeze of this machine
    #[arg(long)]
    pub(crate) freezes: bool,
    /// Write a page, latency plots and the raw histograms to this directory. Implies --freezes
    #[arg(long, value_name = "DIR")]
    pub(crate) report: Option<PathBuf>,
    /// The heading of that page and its plots
    #[arg(long, value_name = "TEXT", requires = "report")]
    pub(crate) title: Option<String>,
    /// Print one JSON object
    #[arg(long)]
    pub(crate) json: bool,
}

#[derive(Clone, Debug)]
pub(crate) enum Target {
    Ringkv(Vec<SocketAddr>),
    Http(SocketAddr),
    Redis(SocketAddr),
}

/// The pace of one step of the timed run.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Rate {
    /// A closed loop.
    Peak,
    PerSecond(u64),
    ShareOfPeak(f64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum Workload {
    /// Gets and puts of opaque values
    Blob,
    /// Rows appended under customers, with an index term; a read is a customer's newest 50
    Ledger,
    /// Half reads, half updates
    YcsbA,
    /// 95% reads, 5% updates
    YcsbB,
    /// Reads alone
    YcsbC,
    /// 95% reads of the latest keys, 5% inserts
    YcsbD,
    /// 95% scans of up to 100 rows, 5% inserts
    YcsbE,
    /// Reads, half of which are followed by a write of the same key
    YcsbF,
}

/// Defaults for the workloads after the first, in their order.
fn by_workload(
    values: [&'static str; 7],
) -> impl Iterator<Item = (&'static str, &'static str, &'static str)> {
    let names = ["ledger", "ycsb-a", "ycsb-b", "ycsb-c", "ycsb-d", "ycsb-e", "ycsb-f"];
    names.into_iter().zip(values).map(|(name, value)| ("workload", name, value))
}

#[derive(Clone, Copy, Debug, ValueEnum)]
pub(crate) enum Distribution {
    Uniform,
    /// A few hot keys and a long tail, with exponent 0.99
    Zipf,
}

impl Options {
    /// Inserts go to as many keys again, after the others.
    pub(crate) fn keys_written(&self) -> u64 {
        if matches!(self.workload, Workload::YcsbD | Workload::YcsbE) {
            2 * self.keys
        } else {
            self.keys
        }
    }

    /// The steps of the timed run. The peak is measured before any share of it is offered.
    pub(crate) fn steps(&self) -> Vec<Rate> {
        let mut steps = self.rate.clone();
        if steps.is_empty() && self.report.is_some() {
            steps.extend(REPORT_SHARES.map(Rate::ShareOfPeak));
        }
        let first = steps.iter().find(|step| !matches!(step, Rate::PerSecond(_)));
        if steps.is_empty() || matches!(first, Some(Rate::ShareOfPeak(_))) {
            steps.insert(0, Rate::Peak);
        }
        steps
    }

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
        if !matches!(self.target, Target::Redis(_)) && self.wait_aof.is_some() {
            return Err("--wait-aof is for a redis:// target; use --consistency".into());
        }
        if !matches!(self.target, Target::Ringkv(_))
            && matches!(self.workload, Workload::Ledger | Workload::YcsbE)
        {
            return Err("this workload scans partitions, which needs a ringkv:// target".into());
        }
        if self.report.is_some() && self.duration.is_zero() {
            return Err("--report needs a timed run; give a --duration above zero".into());
        }
        if self.timeout.is_zero() {
            return Err("--timeout must be above zero".into());
        }
        Ok(())
    }
}

fn target(text: &str) -> Result<Target, String> {
    let addresses = |list| resolve(list).map_err(|error| error.to_string());
    // `localhost` often lists ::1 first, where servers do not listen by default.
    let first = |one| {
        let first = addresses(one)?.into_iter().min_by_key(SocketAddr::is_ipv6);
        first.ok_or_else(|| "the host has no address".to_owned())
    };
    match text.split_once("://") {
        Some(("ringkv", list)) => addresses(list).map(Target::Ringkv),
        Some(("http", one)) if !one.contains(',') => {
            first(one.trim_end_matches('/')).map(Target::Http)
        }
        Some(("redis", one)) if !one.contains(',') => first(one).map(Target::Redis),
        _ => {
            Err("use ringkv://HOST:PORT[,HOST:PORT], http://HOST:PORT or redis://HOST:PORT".into())
        }
    }
}

fn rate(text: &str) -> Result<Rate, String> {
    let rate = match text.strip_suffix('%') {
        None if text == "peak" => Some(Rate::Peak),
        None => text.parse().ok().filter(|it| (1..=RATE_MAX).contains(it)).map(Rate::PerSecond),
        Some(number) => {
            let percent = number.parse::<f64>().ok().filter(|&it| it > 0.0 && it <= PERCENT_MAX);
            percent.map(|percent| Rate::ShareOfPeak(percent / 100.0))
        }
    };
    rate.ok_or_else(|| {
        format!("use 1 to {RATE_MAX} a second, a share of the peak such as 50%, or peak")
    })
}

fn named_run(text: &str) -> Result<(String, PathBuf), String> {
    let (name, path) = text.split_once('=').ok_or("name the run, as in before=reports/monday")?;
    Ok((name.into(), path.into()))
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
