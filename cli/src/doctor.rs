//! `doctor`: whether this machine suits a node. It changes nothing but a temporary file.

#![allow(clippy::disallowed_methods, reason = "it examines the real machine")]

use std::fs;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use ringkv_client::{Error, ErrorKind, printable};
use rustix::fs::{OFlags, fcntl_setfl, statfs};
use rustix::process::{Resource, getrlimit};
use serde_json::json;

use crate::arguments::Connection;
use crate::output::{Outcome, print_line};

const FILES_MIN: u64 = 65_536;
const LOCKED_BYTES_MIN: u64 = 8 << 20;
const SYNCS: usize = 200;
const SYNCS_TIME_MAX: Duration = Duration::from_secs(3);
const SYNC_P99_MAX: Duration = Duration::from_millis(2);

#[derive(Debug, clap::Args)]
pub struct Doctor {
    /// The data directory, which need not exist yet
    #[arg(long, default_value = "ringkv-data")]
    dir: PathBuf,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Verdict {
    Ok,
    /// It cannot be told here.
    Skip,
    Warn,
    /// A node would not start, or would not keep its data.
    Fail,
}

struct Check {
    name: &'static str,
    verdict: Verdict,
    found: String,
    fix: Option<&'static str>,
}

#[repr(align(4096))]
struct Block([u8; 4096]);

impl Check {
    fn new(name: &'static str, is_fine: bool, found: impl ToString, fix: &'static str) -> Self {
        let verdict = if is_fine { Verdict::Ok } else { Verdict::Warn };
        Self { name, verdict, found: printable(&found.to_string()), fix: (!is_fine).then_some(fix) }
    }

    fn skipped(name: &'static str, why: impl ToString) -> Self {
        Self { verdict: Verdict::Skip, ..Self::new(name, true, why, "") }
    }

    fn vital(self) -> Self {
        Self {
            verdict: if self.verdict == Verdict::Warn { Verdict::Fail } else { self.verdict },
            ..self
        }
    }
}

pub(crate) fn doctor(
    Doctor { dir, connection }: &Doctor,
    check_kernel: fn() -> Result<(), String>,
) -> Outcome {
    let kernel = check_kernel();
    let found = kernel.clone().err().unwrap_or("it has all that a node uses".into());
    let fix = "use Linux 6.1 or later, set kernel.io_uring_disabled=0, and in a container use tuning/seccomp.json";
    let mut checks = vec![Check::new("io_uring", kernel.is_ok(), found, fix).vital()];
    checks.push(limit(
        "open files",
        Resource::Nofile,
        FILES_MIN,
        "set LimitNOFILE=1048576, as tuning/ringkv.service does",
    ));
    checks.push(limit(
        "locked memory",
        Resource::Memlock,
        LOCKED_BYTES_MIN,
        "set LimitMEMLOCK=infinity, as tuning/ringkv.service does",
    ));
    checks.extend(disk(dir));
    checks.extend([
        clock_source(),
        clock_discipline(),
        governor(),
        interrupts(),
        cluster(connection),
    ]);

    let word = |check: &Check| ["ok", "skip", "warn", "fail"][check.verdict as usize];
    if connection.json {
        let object = |it: &Check| json!({ "check": it.name, "verdict": word(it), "found": it.found, "fix": it.fix });
        print_line(json!({ "checks": Vec::from_iter(checks.iter().map(object)) }))?;
    } else {
        for check in &checks {
            let fix = check.fix.map(|fix| format!("\n{:21}fix: {fix}", "")).unwrap_or_default();
            print_line(format_args!("{:6}{:15}{}{fix}", word(check), check.name, check.found))?;
        }
    }
    match checks.iter().any(|check| check.verdict == Verdict::Fail) {
        true => {
            Err(Error::new(ErrorKind::Refused, "this machine is not fit for a node yet").into())
        }
        false => Ok(()),
    }
}

/// A node raises its own limits to the hard ones.
fn limit(name: &'static str, resource: Resource, least: u64, fix: &'static str) -> Check {
    let hard = getrlimit(resource).maximum;
    let found = hard.map_or("no limit".into(), |hard| format!("the hard limit is {hard}"));
    Check::new(name, hard.is_none_or(|hard| hard >= least), found, fix)
}

fn disk(dir: &Path) -> Vec<Check> {
    let place = dir.ancestors().find(|dir| dir.exists()).unwrap_or(Path::new("."));
    let fix = "give --dir a directory on XFS or ext4, on a local disk, that this user may write";
    let is_memory = statfs(place).is_ok_and(|volume| volume.f_type == libc::TMPFS_MAGIC);
    let mut times = match time_syncs(place) {
        Ok(_) if is_memory => {
            return vec![
                Check::new(
                    "O_DIRECT",
                    false,
                    format!("{place:?} is in memory, and is lost at a restart"),
                    fix,
                )
                .vital(),
            ];
        }
        Ok(times) => times,
        Err(error) => {
            return vec![Check::new("O_DIRECT", false, format!("{place:?}: {error}"), fix).vital()];
        }
    };
    times.sort();
    let (median, p99) = (times[times.len() / 2], times[times.len() * 99 / 100]);
    let found = format!("median {median:.0?}, p99 {p99:.0?}, over {} writes of 4 KiB", times.len());
    let slow = "every write waits for this; use an NVMe drive with power-loss protection, and nothing else on it";
    vec![
        Check::new("O_DIRECT", true, format!("it works in {place:?}"), fix),
        Check::new("sync latency", p99 <= SYNC_P99_MAX, found, slow),
    ]
}

/// As the commit log does, it overwrites blocks that are already there.
fn time_syncs(dir: &Path) -> io::Result<Vec<Duration>> {
    let (file, block) = (tempfile::tempfile_in(dir)?, Box::new(Block([1; _])));
    fcntl_setfl(&file, OFlags::DIRECT)?;
    let write = |index: usize| file.write_all_at(&block.0, (index * block.0.len()) as u64);
    (0..SYNCS).try_for_each(write)?;
    file.sync_all()?;
    let end = Instant::now() + SYNCS_TIME_MAX;
    let timed = |index| {
        let start = Instant::now();
        write(index).and_then(|()| file.sync_data()).map(|()| start.elapsed())
    };
    (0..SYNCS).take_while(|&index| index == 0 || Instant::now() < end).map(timed).collect()
}

fn setting(path: impl AsRef<Path>) -> Option<String> {
    fs::read_to_string(path).ok().map(|text| text.trim().to_owned())
}

fn entries(dir: &str) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path())
}

fn clock_source() -> Check {
    let Some(source) = setting("/sys/devices/system/clocksource/clocksource0/current_clocksource")
    else {
        return Check::skipped("clock source", "it is not shown");
    };
    let is_fast =
        ["tsc", "kvm-clock", "arch_sys_counter", "hyperv_clocksource_tsc_page"].contains(&&*source);
    Check::new(
        "clock source",
        is_fast,
        source,
        "each request reads the clock; see why the kernel gave up tsc, in dmesg",
    )
}

fn clock_discipline() -> Check {
    #[allow(unsafe_code, reason = "no library that is in use wraps adjtimex")]
    // SAFETY: all zeros is a valid `timex`, and with no mode set the call only writes to it.
    let state = unsafe { libc::adjtimex(&mut std::mem::zeroed()) };
    match state {
        -1 => Check::skipped("clock", io::Error::last_os_error()),
        libc::TIME_ERROR => Check::new(
            "clock",
            false,
            "nothing keeps it in time",
            "run chrony; nodes must agree within --max-clock-skew",
        ),
        _ => Check::new("clock", true, "it is kept in time", ""),
    }
}

fn governor() -> Check {
    let governors = entries("/sys/devices/system/cpu/cpufreq")
        .filter_map(|policy| setting(policy.join("scaling_governor")));
    let Some(worst) = governors.max_by_key(|name| name != "performance") else {
        return Check::skipped("CPU governor", "this machine does not control its CPUs' speed");
    };
    Check::new(
        "CPU governor",
        worst == "performance",
        worst,
        "run tuning/tune-host --apply, or cpupower frequency-set -g performance",
    )
}

/// The kernel spreads an NVMe drive's interrupts by itself. A network card's are left to the operator.
fn interrupts() -> Check {
    let numbers = entries("/sys/class/net")
        .flat_map(|card| entries(&card.join("device/msi_irqs").to_string_lossy()));
    let cpus = numbers.filter_map(|irq| {
        setting(Path::new("/proc/irq").join(irq.file_name()?).join("effective_affinity_list"))
    });
    let (mut cpus, fix) = (
        Vec::from_iter(cpus),
        "stop irqbalance and run tuning/tune-host --apply, which gives each queue a CPU",
    );
    let queues = cpus.len();
    cpus.sort();
    cpus.dedup();
    if entries("/proc")
        .any(|process| setting(process.join("comm")).is_some_and(|name| name == "irqbalance"))
    {
        Check::new("interrupts", false, "irqbalance moves them between CPUs", fix)
    } else if queues == 0 {
        Check::skipped("interrupts", "no network card shows any")
    } else {
        Check::new(
            "interrupts",
            queues <= 2 || cpus.len() > 1,
            format!("the network's {queues} are on {} CPU(s)", cpus.len()),
            fix,
        )
    }
}

fn cluster(connection: &Connection) -> Check {
    match connection.client().and_then(|client| client.status()) {
        Ok(status) if status.warnings.is_empty() => {
            Check::new("cluster", true, "it has no warnings", "")
        }
        Ok(status) => {
            Check::new("cluster", false, status.warnings.join("; "), "see `ringkv status`")
        }
        Err(error) if error.is_unreachable() => {
            Check::skipped("cluster", "none was reached at --addr")
        }
        Err(error) => Check::skipped("cluster", error),
    }
}
