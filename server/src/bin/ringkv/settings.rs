//! A node's settings, which are the same as flags and as the keys of a config file.

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytesize::ByteSize;
use clap::{Args, FromArgMatches, ValueEnum};
use ringkv_engine::{Compaction, SyncMode};
use ringkv_server::{
    Config, DailyWindow, Join, Listen, MEMORY_PER_SHARD_BYTES_MIN, Secret, Security,
};
use ringkv_wire::limits::SHARDS_MAX;
use ringkv_wire::{Name, Weight};

use crate::certificate::CertificateFiles;
use crate::data_dir::SECRET_FILE;

const DIR_DEFAULT: &str = "ringkv-data";
const MEMORY_DEFAULT: ByteSize = ByteSize::gib(2);
/// Below it the program itself and its other threads do not fit beside a shard.
const MEMORY_MIN: ByteSize = ByteSize::mib(96);

#[derive(Args, Debug)]
pub(crate) struct Settings {
    /// The data directory. A new one founds a cluster, unless --join is given [default: ringkv-data]
    #[arg(long)]
    dir: Option<PathBuf>,
    /// Where to listen for clients [default: as in the last run, or 127.0.0.1:7400]
    #[arg(long, value_name = "ADDR", value_parser = address)]
    listen: Option<SocketAddr>,
    /// The client address of a member of the cluster to join. A restart ignores it
    #[arg(long, value_name = "ADDR")]
    join: Option<String>,
    /// A copy of a member's cluster.secret, for --join
    #[arg(long, value_name = "FILE")]
    secret_file: Option<PathBuf>,
    /// With --join: take the place of this dead member, named by its address or id
    #[arg(long, value_name = "NODE")]
    replace: Option<String>,
    /// Serve although the directory is an old copy. Writes may be lost, and deleted rows return
    #[arg(long)]
    accept_old_copy: bool,
    /// Threads that hold data [default: the usable CPUs less one, at least one]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=i64::from(SHARDS_MAX)))]
    shards: Option<u16>,
    /// All the memory that the node may use [default: 2GiB]
    #[arg(long, value_name = "SIZE")]
    memory: Option<ByteSize>,
    /// Each datacenter has its own replicas of a table [default: that of the --join node, or dc1]
    #[arg(long, value_name = "NAME")]
    datacenter: Option<Name>,
    /// Nodes that may fail together share a rack, and a row's replicas go to different ones
    #[arg(long, value_name = "NAME")]
    rack: Option<Name>,
    /// This node's share of the data, from 0.1 to 16 [default: 1]
    #[arg(long)]
    weight: Option<Weight>,
    /// When the commit log is synced [default: group]
    #[arg(long, ignore_case = true)]
    sync: Option<SyncChoice>,
    /// How files are merged [default: tiered]
    #[arg(long, ignore_case = true)]
    compaction: Option<CompactionChoice>,
    /// How far a write's timestamp may be from this node's clock [default: 5s]
    #[arg(long, value_name = "DURATION")]
    max_clock_skew: Option<humantime::Duration>,
    /// How long to keep writes for a node that is away; 0s leaves them to repair [default: 3h]
    #[arg(long, value_name = "DURATION")]
    hint_window: Option<humantime::Duration>,
    /// The disk space for writes kept for other nodes [default: 16GiB]
    #[arg(long, value_name = "SIZE")]
    hint_quota: Option<ByteSize>,
    /// How often replicas are compared [default: 24h]
    #[arg(long, value_name = "DURATION")]
    repair_interval: Option<humantime::Duration>,
    /// The hours in UTC for routine repairs, such as 01:00-05:00 [default: any]
    #[arg(long, value_name = "FROM-TO")]
    repair_window: Option<DailyWindow>,
    /// Where clients reach this node [default: the --listen address]
    #[arg(long, value_name = "ADDR", value_parser = address)]
    advertise: Option<SocketAddr>,
    /// Where to listen for other nodes [default: one port above --listen]
    #[arg(long, value_name = "ADDR", value_parser = address)]
    peer_listen: Option<SocketAddr>,
    /// Where other nodes reach this one [default: the --peer-listen address]
    #[arg(long, value_name = "ADDR", value_parser = address)]
    peer_advertise: Option<SocketAddr>,
    /// Where to listen for HTTP [default: two ports above --listen]
    #[arg(long, value_name = "ADDR", value_parser = address)]
    http_listen: Option<SocketAddr>,
    /// Use TLS and tokens on loopback too. Beyond it they are on by themselves
    #[arg(long)]
    secure: bool,
    /// Use no encryption and no client credentials, even beyond loopback
    #[arg(long)]
    insecure_plaintext: bool,
    /// Your own certificate chain for clients, read again when it changes [default: one from ca.pem]
    #[arg(long, value_name = "FILE")]
    tls_cert: Option<PathBuf>,
    /// The private key of --tls-cert
    #[arg(long, value_name = "FILE")]
    tls_key: Option<PathBuf>,
    /// The CA of --tls-cert, against which it is checked before it is used
    #[arg(long, value_name = "FILE")]
    tls_ca: Option<PathBuf>,
    /// How log lines are written [default: text]
    #[arg(long, ignore_case = true)]
    log_format: Option<LogFormat>,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum LogFormat {
    Text,
    /// One object a line
    Json,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum SyncChoice {
    /// Before each write is acknowledged
    Group,
    /// Every 10 ms: a power cut can lose acknowledged writes
    Periodic,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum CompactionChoice {
    /// Writes less
    Tiered,
    /// Takes less space, and reads fewer files
    Leveled,
}

pub(crate) fn address(text: &str) -> Result<SocketAddr, String> {
    let found = text.to_socket_addrs().map_err(|error| format!("{error}; give it as HOST:PORT"))?;
    // `localhost` often lists ::1 first, where the default listener is not.
    found.min_by_key(SocketAddr::is_ipv6).ok_or_else(|| "that name has no address".into())
}

fn read_secret(path: &Path) -> Result<Secret> {
    std::fs::read_to_string(path)?.parse().map_err(anyhow::Error::msg)
}

impl Settings {
    /// Fills what the flags left out from a TOML file, whose keys are the flags' names.
    pub(crate) fn or_file(self, path: &Path) -> Result<Self> {
        let file = Self::read(path).with_context(|| format!("config file {}", path.display()))?;
        ensure!(!file.accept_old_copy, "--accept-old-copy is for one start, and not for a file");
        Ok(Self {
            accept_old_copy: self.accept_old_copy,
            dir: self.dir.or(file.dir),
            listen: self.listen.or(file.listen),
            join: self.join.or(file.join),
            secret_file: self.secret_file.or(file.secret_file),
            replace: self.replace.or(file.replace),
            datacenter: self.datacenter.or(file.datacenter),
            shards: self.shards.or(file.shards),
            memory: self.memory.or(file.memory),
            rack: self.rack.or(file.rack),
            weight: self.weight.or(file.weight),
            sync: self.sync.or(file.sync),
            compaction: self.compaction.or(file.compaction),
            max_clock_skew: self.max_clock_skew.or(file.max_clock_skew),
            hint_window: self.hint_window.or(file.hint_window),
            hint_quota: self.hint_quota.or(file.hint_quota),
            repair_interval: self.repair_interval.or(file.repair_interval),
            repair_window: self.repair_window.or(file.repair_window),
            advertise: self.advertise.or(file.advertise),
            peer_listen: self.peer_listen.or(file.peer_listen),
            peer_advertise: self.peer_advertise.or(file.peer_advertise),
            http_listen: self.http_listen.or(file.http_listen),
            secure: self.secure || file.secure && !self.insecure_plaintext,
            insecure_plaintext: self.insecure_plaintext || file.insecure_plaintext && !self.secure,
            tls_cert: self.tls_cert.or(file.tls_cert),
            tls_key: self.tls_key.or(file.tls_key),
            tls_ca: self.tls_ca.or(file.tls_ca),
            log_format: self.log_format.or(file.log_format),
        })
    }

    /// The keys go through the flags' own parser, so the two cannot drift apart.
    fn read(path: &Path) -> Result<Self> {
        let command = Self::augment_args(clap::Command::new("config")).no_binary_name(true);
        let mut flags = Vec::new();
        let text = std::fs::read_to_string(path)?;
        // The parser's own message quotes the line, which may be a secret in the wrong file.
        let table = text.parse::<toml::Table>().map_err(|error| {
            let before = text.bytes().take(error.span().map_or(0, |span| span.start));
            anyhow!(
                "line {}: {}",
                1 + before.filter(|&byte| byte == b'\n').count(),
                error.message()
            )
        })?;
        for (key, value) in table {
            let name = key.to_ascii_lowercase().replace('_', "-");
            let known = command.get_arguments().any(|flag| flag.get_long() == Some(&name));
            ensure!(known, "unknown key {key:?}; the keys are the flags of `ringkv serve --help`");
            flags.extend(match value {
                toml::Value::String(text) => Some(format!("--{name}={text}")),
                toml::Value::Integer(number) => Some(format!("--{name}={number}")),
                toml::Value::Float(number) => Some(format!("--{name}={number}")),
                toml::Value::Boolean(on) => on.then(|| format!("--{name}")),
                other => bail!("{key:?} cannot be a {}", other.type_str()),
            });
        }
        let matches = command.try_get_matches_from(flags).map_err(|error| {
            let text = error.to_string();
            anyhow!(
                "{}",
                text.split("\n\n").next().unwrap_or_default().trim_start_matches("error: ")
            )
        })?;
        Ok(Self::from_arg_matches(&matches)?)
    }

    pub(crate) fn logs_json(&self) -> bool {
        matches!(self.log_format, Some(LogFormat::Json))
    }

    pub(crate) fn certificate(&self) -> Result<Option<CertificateFiles>> {
        match [&self.tls_cert, &self.tls_key, &self.tls_ca].map(Clone::clone) {
            [Some(chain), Some(key), Some(ca)] => Ok(Some(CertificateFiles([chain, key, ca]))),
            [None, None, None] => Ok(None),
            _ => bail!("--tls-cert, --tls-key and --tls-ca go together"),
        }
    }

    pub(crate) fn memory(&self) -> ByteSize {
        self.memory.unwrap_or(MEMORY_DEFAULT)
    }

    pub(crate) fn into_config(self) -> Result<Config> {
        let memory = self.memory();
        let affordable = memory.as_u64() / MEMORY_PER_SHARD_BYTES_MIN as u64;
        let shards = self.shards.unwrap_or_else(|| {
            default_shards(1).min(affordable.clamp(1, SHARDS_MAX.into()) as u16)
        });
        ensure!(
            u64::from(shards) <= affordable && memory >= MEMORY_MIN,
            "--memory {memory} is too little for {shards} shard(s), which need {} each and {MEMORY_MIN} at least; give a size such as 2GiB, or fewer --shards",
            ByteSize(MEMORY_PER_SHARD_BYTES_MIN as u64)
        );

        let dir = std::path::absolute(self.dir.as_deref().unwrap_or(DIR_DEFAULT.as_ref()))
            .context("--dir")?;
        let mut config = Config::new(dir, shards, memory.as_u64() as usize);
        if !config.dir.join(ringkv_server::STATE_FILE).exists() {
            config.join = self.join()?;
        } else if let Some(given) = &self.secret_file
            && let [Ok(given), Ok(own)] =
                [given, &config.dir.join(SECRET_FILE)].map(|it| read_secret(it))
        {
            ensure!(
                given.to_hex() == own.to_hex(),
                "{} belongs to another cluster than --secret-file does, perhaps one that it founded by being started without --join; to join, use an empty directory",
                config.dir.display()
            );
        }
        config.accepts_old_copy = self.accept_old_copy;
        config.listen = Listen {
            client: self.listen,
            peer: self.peer_listen,
            http: self.http_listen,
            advertise: self.advertise,
            peer_advertise: self.peer_advertise,
            security: match (self.secure || self.tls_cert.is_some(), self.insecure_plaintext) {
                (true, true) => {
                    bail!("--insecure-plaintext goes with neither --secure nor --tls-cert")
                }
                (true, false) => Security::On,
                (false, true) => Security::Off,
                (false, false) => Security::AsNeeded,
            },
        };
        if let Some(skew) = self.max_clock_skew {
            ensure!(
                skew.as_millis() >= 100,
                "--max-clock-skew must be at least 100ms, to cover a request's own travel"
            );
            config.max_clock_skew = skew.into();
        }
        config.hint_window = self.hint_window.map_or(config.hint_window, Into::into);
        config.hint_quota_bytes = self.hint_quota.map_or(config.hint_quota_bytes, |size| size.0);
        config.repair_interval = self.repair_interval.map_or(config.repair_interval, Into::into);
        ensure!(config.repair_interval.as_secs() >= 1, "--repair-interval must be at least 1s");
        (config.datacenter, config.rack, config.weight) = (self.datacenter, self.rack, self.weight);
        config.repair_window = self.repair_window;
        if let Some(SyncChoice::Periodic) = self.sync {
            config.engine.sync = SyncMode::Periodic;
        }
        match self.compaction {
            Some(CompactionChoice::Tiered) => config.engine.compaction = Compaction::Tiered,
            Some(CompactionChoice::Leveled) => config.engine.compaction = Compaction::Leveled,
            None => {}
        }
        Ok(config)
    }

    fn join(&self) -> Result<Option<Join>> {
        let (member, path) = match (&self.join, &self.secret_file) {
            (None, None) if self.replace.is_some() => {
                bail!("--replace goes with --join and --secret-file")
            }
            (None, None) => return Ok(None),
            (Some(member), Some(path)) => (member, path),
            (Some(_), None) => {
                bail!("--join needs --secret-file, a copy of a member's cluster.secret")
            }
            (None, Some(_)) => {
                bail!(
                    "--secret-file goes with --join; a founding node makes its own secret. If this node was a member and has lost its disk, give --join and --replace"
                )
            }
        };
        let address = address(member).map_err(|error| anyhow!("--join {member:?}: {error}"))?;
        let is_secret = path.to_string_lossy().parse::<Secret>().is_ok();
        ensure!(!is_secret, "--secret-file takes the path of the secret's file, not the secret");
        let secret =
            read_secret(path).with_context(|| format!("--secret-file {}", path.display()))?;
        Ok(Some(Join { address, secret, replaces: self.replace.clone() }))
    }
}

/// A node's share of the CPUs when there are `nodes` of them, less one for its control core.
pub(crate) fn default_shards(nodes: u16) -> u16 {
    let share = ringkv_runtime::usable_cpus() / usize::from(nodes);
    share.saturating_sub(1).clamp(1, SHARDS_MAX.into()) as u16
}
