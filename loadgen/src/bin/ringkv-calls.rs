//! Times one operation through the Rust clients, called as an application calls them.
//!
//! `scripts/bench wide` runs it. It makes the table that the operation needs, writes the rows that
//! it reads, prints `ready`, and then prints the timed calls as one JSON object.
#![expect(clippy::disallowed_methods, reason = "it reads the real clock")]

use std::error::Error;
use std::hint::black_box;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use clap::{Parser, ValueEnum};
use hdrhistogram::Histogram;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use ringkv_client::{
    BatchRow, Client, Conflicts, GetOptions, PageOptions, Range, TableSpec, WriteOptions, blocking,
};

const KEYS_MAX: u32 = 2000;
/// Keeps what is read within any node's cache.
const DATA_BYTES_MAX: usize = 32 << 20;
/// Of a scan, a lookup, a batch or a multi-get.
const ROWS: usize = 50;
const MEMBERS: u32 = 20;
const INDEX: &str = "term";
const TTL: Duration = Duration::from_secs(3600);

type Outcome<T> = Result<T, Box<dyn Error + Send + Sync>>;

/// Times one operation through ringkv's Rust clients. It overwrites tables named calls-*.
#[derive(Parser)]
#[command(name = "ringkv-calls", version)]
struct Options {
    operation: Operation,
    /// The nodes. Credentials come from RINGKV_TOKEN and RINGKV_CA_FILE
    #[arg(long)]
    addr: String,
    /// Call the blocking client from threads, and not the async one from tasks on one thread
    #[arg(long)]
    blocking: bool,
    /// Threads or tasks, each with one call in flight
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    callers: u16,
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u32).range(..=4 << 20))]
    value_size: u32,
    #[arg(long, default_value = "1s", value_parser = humantime::parse_duration)]
    duration: Duration,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Operation {
    Get,
    Put,
    PutTtl,
    PutIndexed,
    Delete,
    GetMany,
    Batch,
    Scan,
    Lookup,
    /// Read a row's siblings and replace them
    Merge,
    Increment,
    AddMember,
}

struct Job {
    operation: Operation,
    table: String,
    keys: Vec<String>,
    sorts: Vec<String>,
    value: Vec<u8>,
}

/// The body of one call, for either client. It fails unless a read finds all that it should.
macro_rules! call {
    ($client:ident, $job:ident, $random:ident $(, $await:tt)?) => {{
        let Job { table, keys, value, .. } = &*$job;
        let key = &keys[$random.random_range(0..keys.len())];
        let write = WriteOptions { table, ..Default::default() };
        let read = GetOptions { table, ..Default::default() };
        let page = PageOptions { table, limit: ROWS as u32, ..Default::default() };
        let is_whole = match $job.operation {
            Operation::Get => {
                let entry = $client.get_with(key, read)$(.$await)??;
                entry.is_some_and(|entry| entry.value.len() == value.len())
            }
            Operation::GetMany => {
                let many: Vec<_> = (0..ROWS).map(|_| &keys[$random.random_range(0..keys.len())]).collect();
                $client.get_many(&many, read)$(.$await)??.iter().all(Option::is_some)
            }
            Operation::Scan => $client.scan(key, Range::default(), page)$(.$await)??.entries.len() == ROWS,
            Operation::Lookup => $client.lookup(INDEX, key, page)$(.$await)??.entries.len() == ROWS,
            writing => {
                let index = [(INDEX, key.as_bytes())];
                black_box(match writing {
                    Operation::PutTtl => $client.put_with(key, value, WriteOptions { ttl: Some(TTL), ..write })$(.$await)?,
                    Operation::PutIndexed => $client.put_with(key, value, WriteOptions { index: &index, ..write })$(.$await)?,
                    Operation::Delete => $client.delete_with(key, write)$(.$await)?,
                    Operation::Batch => $client.batch(key, &$job.rows(&[]), write)$(.$await)?,
                    Operation::Merge => $client.merge(key, write, |_| value)$(.$await)?,
                    Operation::Increment => $client.increment(key, 1, write)$(.$await)?,
                    Operation::AddMember => {
                        let member = $random.random_range(0..MEMBERS).to_be_bytes();
                        $client.add_members(key, &[member], write)$(.$await)?
                    }
                    _ => $client.put_with(key, value, write)$(.$await)?,
                }?);
                true
            }
        };
        if !is_whole {
            return Err(format!("a read of {key} did not find what was written").into());
        }
    }};
}

/// One caller's latencies, in nanoseconds.
macro_rules! keep_calling {
    ($client:ident, $job:ident, $seed:ident, $end:ident $(, $await:tt)?) => {{
        let mut random = SmallRng::seed_from_u64($seed.into());
        let (mut latencies, mut start) = (Histogram::<u64>::new(2)?, Instant::now());
        while start < $end {
            call!($client, $job, random $(, $await)?);
            let now = Instant::now();
            latencies.record((now - start).as_nanos() as u64)?;
            start = now;
        }
        Outcome::Ok(latencies)
    }};
}

impl Job {
    fn new(options: &Options) -> Self {
        let (operation, value_bytes) = (options.operation, options.value_size as usize);
        let has_partitions =
            matches!(operation, Operation::Scan | Operation::Lookup | Operation::Batch);
        let key_bytes = value_bytes.max(1) * if has_partitions { ROWS } else { 1 };
        let keys = (DATA_BYTES_MAX / key_bytes).clamp(1, KEYS_MAX as usize);
        Self {
            operation,
            table: format!("calls-{operation:?}").to_lowercase(),
            keys: (0..keys).map(|key| format!("key:{key:012}")).collect(),
            sorts: (0..ROWS).map(|row| format!("{row:08}")).collect(),
            value: SmallRng::seed_from_u64(0).random_iter().take(value_bytes).collect(),
        }
    }

    fn rows<'a>(&'a self, index: &'a [(&'a str, &'a [u8])]) -> Vec<BatchRow<'a>> {
        let row =
            |sort: &'a String| BatchRow { sort: sort.as_bytes(), value: Some(&self.value), index };
        self.sorts.iter().map(row).collect()
    }

    fn prepare(&self, client: &blocking::Client) -> Outcome<()> {
        let conflicts = match self.operation {
            Operation::Merge => Conflicts::Siblings,
            Operation::Increment => Conflicts::Counter,
            Operation::AddMember => Conflicts::Set,
            _ => Conflicts::Lww,
        };
        if client.cluster()?.table_named(&self.table).is_err() {
            client.create_table(&TableSpec { conflicts, ..TableSpec::new(&self.table) })?;
        }
        let write = WriteOptions { table: &self.table, ..Default::default() };
        for key in &self.keys {
            match self.operation {
                Operation::Get | Operation::GetMany => client.put_with(key, &self.value, write)?,
                Operation::Scan => client.batch(key, &self.rows(&[]), write)?,
                Operation::Lookup => {
                    client.batch(key, &self.rows(&[(INDEX, key.as_bytes())]), write)?
                }
                _ => break,
            };
        }
        Ok(())
    }
}

fn on_threads(
    client: &blocking::Client,
    job: &Job,
    callers: u16,
    end: Instant,
) -> Outcome<Vec<Histogram<u64>>> {
    thread::scope(|scope| {
        let spawn = |seed: u16| scope.spawn(move || keep_calling!(client, job, seed, end));
        let threads: Vec<_> = (0..callers).map(spawn).collect();
        threads.into_iter().map(|thread| thread.join().expect("it does not panic")).collect()
    })
}

async fn on_tasks(options: &Options, job: Arc<Job>, end: Instant) -> Outcome<Vec<Histogram<u64>>> {
    let (client, mut tasks) = (Client::connect(&options.addr).await?, tokio::task::JoinSet::new());
    for seed in 0..options.callers {
        let (client, job) = (client.clone(), job.clone());
        tasks.spawn(async move { keep_calling!(client, job, seed, end, await) });
    }
    tasks.join_all().await.into_iter().collect()
}

fn main() -> Outcome<()> {
    let options = Options::parse();
    let (job, client) = (Job::new(&options), blocking::Client::connect(&options.addr)?);
    job.prepare(&client)?;
    println!("ready");

    let start = Instant::now();
    let end = start.checked_add(options.duration).ok_or("--duration is too long")?;
    let each = if options.blocking {
        on_threads(&client, &job, options.callers, end)?
    } else {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        runtime.block_on(on_tasks(&options, Arc::new(job), end))?
    };
    let seconds = start.elapsed().as_secs_f64();
    let latencies: Histogram<u64> = each.into_iter().sum();
    let micros = |quantile| latencies.value_at_quantile(quantile) as f64 / 1e3;
    let figures = serde_json::json!({
        "ops": latencies.len(),
        "seconds": seconds,
        "ops_per_second": latencies.len() as f64 / seconds,
        "p50_us": micros(0.5),
        "p99_us": micros(0.99),
    });
    println!("{figures}");
    Ok(())
}
