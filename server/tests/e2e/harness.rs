//! Nodes as child processes, which end with the test.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use ringkv_client::blocking::Client;
pub(crate) use rustix::process::Signal;
use rustix::process::{Pid, kill_process};
use tempfile::TempDir;

pub(crate) const BINARY: &str = env!("CARGO_BIN_EXE_ringkv");
/// Far beyond what anything takes on a busy machine. It bounds a failing test, not a passing one.
pub(crate) const PATIENCE: Duration = Duration::from_secs(60);

/// The binary, unaffected by the caller's environment.
pub(crate) fn ringkv() -> Command {
    let mut command = Command::new(BINARY);
    command.env_clear().stdin(Stdio::null());
    command
}

/// On a real file system, which the system's temporary directory may not be.
pub(crate) fn temp_dir() -> TempDir {
    tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

/// A loopback address of its own, so that tests never compete for ports.
pub(crate) fn fresh_address() -> SocketAddr {
    static NEXT: AtomicU32 = AtomicU32::new(1);
    let host = (1 + std::process::id() % 16_000) << 10 | NEXT.fetch_add(1, Ordering::Relaxed);
    (Ipv4Addr::from_bits(127 << 24 | host), 17_400).into()
}

/// Polls until `attempt` gives a value.
pub(crate) fn eventually<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// A child process that is killed when dropped.
pub(crate) struct Process(pub(crate) Child);

impl Process {
    /// Starts it and waits for its `ready` line. If it exits instead, the error is its stderr.
    pub(crate) fn start(command: &mut Command, log: &Path) -> Result<(Self, String), String> {
        command.stdout(Stdio::piped()).stderr(File::create(log).unwrap());
        let mut process = Self(command.spawn().unwrap());
        let mut line = String::new();
        BufReader::new(process.0.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        if line.starts_with("ready") {
            return Ok((process, line));
        }
        assert_eq!(process.wait().code(), Some(1), "{}", std::fs::read_to_string(log).unwrap());
        Err(std::fs::read_to_string(log).unwrap())
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
    }

    pub(crate) fn wait(&mut self) -> ExitStatus {
        eventually("the process exits", || self.0.try_wait().unwrap())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

pub(crate) struct Node {
    process: Option<Process>,
    pub(crate) address: SocketAddr,
    pub(crate) dir: PathBuf,
    pub(crate) shards: u16,
    pub(crate) flags: Vec<String>,
    _root: TempDir,
}

impl Node {
    /// A node that has not been started, with one shard.
    pub(crate) fn new() -> Self {
        let root = temp_dir();
        let dir = root.path().join("node");
        Self {
            process: None,
            address: fresh_address(),
            dir,
            shards: 1,
            flags: Vec::new(),
            _root: root,
        }
    }

    pub(crate) fn command(&self) -> Command {
        let mut command = ringkv();
        command.arg("serve").arg("--dir").arg(&self.dir).arg(format!("--listen={}", self.address));
        command.arg(format!("--shards={}", self.shards)).args(&self.flags);
        command
    }

    /// The error is what the node printed before it exited.
    pub(crate) fn try_start(&mut self, command: &mut Command) -> Result<(), String> {
        self.process = Some(Process::start(command, &self.dir.with_extension("log"))?.0);
        Ok(())
    }

    pub(crate) fn try_join(&mut self, member: &Node) -> Result<(), String> {
        self.try_start(&mut self.join_command(member))
    }

    pub(crate) fn join_command(&self, member: &Node) -> Command {
        let mut command = self.command();
        command.arg(format!("--join={}", member.address));
        command.arg("--secret-file").arg(member.dir.join("cluster.secret"));
        command
    }

    pub(crate) fn wait(&mut self) -> ExitStatus {
        self.process.take().unwrap().wait()
    }

    pub(crate) fn start(&mut self) {
        self.try_start(&mut self.command()).unwrap();
    }

    pub(crate) fn signal(&self, signal: Signal) {
        self.process.as_ref().unwrap().signal(signal);
    }

    /// One of the sizes in the kernel's status of the process.
    pub(crate) fn memory_mib(&self, label: &str) -> usize {
        let path = format!("/proc/{}/status", self.process.as_ref().unwrap().0.id());
        let status = std::fs::read_to_string(path).unwrap();
        let mut words = status.split_whitespace().skip_while(|&word| word != label);
        words.nth(1).unwrap().parse::<usize>().unwrap() >> 10
    }

    /// As `kill -9`.
    pub(crate) fn kill(&mut self) {
        self.process = None;
    }

    /// Sends SIGTERM, and checks that the stop was clean.
    pub(crate) fn stop(&mut self) {
        self.signal(Signal::TERM);
        assert!(self.process.take().unwrap().wait().success());
    }

    pub(crate) fn port_above(&self, offset: u16) -> SocketAddr {
        SocketAddr::new(self.address.ip(), self.address.port() + offset)
    }
}

pub(crate) struct Cluster {
    pub(crate) nodes: Vec<Node>,
}

impl Cluster {
    /// Nodes of one shard each.
    pub(crate) fn start(nodes: usize) -> Self {
        Self::with_shards(&vec![1; nodes])
    }

    pub(crate) fn with_shards(shards: &[u16]) -> Self {
        Self::with_flags(shards, &[])
    }

    pub(crate) fn with_flags(shards: &[u16], flags: &[&'static str]) -> Self {
        let mut nodes: Vec<Node> = Vec::new();
        for &shards in shards {
            let mut node = Node::new();
            (node.shards, node.flags) =
                (shards, flags.iter().map(|flag| flag.to_string()).collect());
            match nodes.last() {
                None => node.start(),
                Some(member) => node.try_join(member).unwrap(),
            }
            nodes.push(node);
        }
        Self { nodes }
    }

    /// As `--addr` takes them.
    pub(crate) fn addresses(&self) -> String {
        self.nodes.iter().map(|node| node.address.to_string()).collect::<Vec<_>>().join(",")
    }

    pub(crate) fn client(&self) -> Client {
        Client::connect(&self.addresses()).unwrap().with_timeout(PATIENCE)
    }
}
