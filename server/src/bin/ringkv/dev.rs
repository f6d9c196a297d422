//! `ringkv dev`: several ordinary nodes as child processes.

use std::io::{BufRead, BufReader, Write};
use std::net::SocketAddr;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, ChildStderr, Command, Stdio};
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result, bail, ensure};
use bytesize::ByteSize;
use rustix::process::{Pid, Signal, kill_process, set_parent_process_death_signal};
use signal_hook::consts::{SIGCHLD, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use crate::data_dir::SECRET_FILE;
use crate::settings::{address, default_shards};

const PORT_STEP: u16 = 10;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// How many nodes to run
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..=64))]
    nodes: u16,
    /// Holds node1, node2 and so on. Their data lasts from run to run
    #[arg(long, default_value = "ringkv-dev")]
    dir: PathBuf,
    /// The first node's client address. The others are ten ports apart
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:7400", value_parser = address)]
    listen: SocketAddr,
    /// Shards for each node [default: the usable CPUs, shared out]
    #[arg(long, value_name = "N")]
    shards: Option<u16>,
    /// Memory for each node [default: 2GiB]
    #[arg(long, value_name = "SIZE")]
    memory: Option<ByteSize>,
}

/// A running node, stopped cleanly when dropped.
struct Node {
    address: SocketAddr,
    process: Child,
    logs: Option<JoinHandle<()>>,
}

pub(crate) fn run(arguments: &Arguments) -> Result<()> {
    ensure!(
        arguments.listen.ip().is_loopback(),
        "`ringkv dev` listens on loopback only; use `ringkv serve` for other addresses"
    );
    let mut nodes =
        (0..arguments.nodes).map(|index| start(arguments, index)).collect::<Result<Vec<_>>>()?;
    let mut signals = Signals::new([SIGINT, SIGTERM, SIGCHLD])?;
    let listed = nodes.iter().map(|node| format!("{} (pid {})", node.address, node.process.id()));
    writeln!(std::io::stdout(), "ready {}", listed.collect::<Vec<_>>().join(", "))?;

    // One may have ended while the others started.
    loop {
        nodes.retain_mut(|node| {
            let ended = node.process.try_wait().ok().flatten();
            ended
                .inspect(|status| eprintln!("the node at {} ended ({status})", node.address))
                .is_none()
        });
        ensure!(!nodes.is_empty(), "every node has ended");
        if signals.forever().next() != Some(SIGCHLD) {
            break;
        }
    }
    nodes.iter_mut().for_each(Node::ask_to_stop);
    Ok(())
}

/// Returns once the node serves, so that the next can join through the first.
fn start(arguments: &Arguments, index: u16) -> Result<Node> {
    let Arguments { nodes, dir, listen, shards, memory } = arguments;
    let port =
        listen.port().checked_add(index * PORT_STEP).context("--listen needs a lower port")?;
    let address = SocketAddr::new(listen.ip(), port);
    let name = format!("node{}", index + 1);

    let mut command = Command::new(std::env::current_exe()?);
    command.arg("serve").arg("--dir").arg(dir.join(&name)).arg(format!("--listen={address}"));
    command.arg(format!("--shards={}", shards.unwrap_or_else(|| default_shards(*nodes))));
    command.args(memory.map(|memory| format!("--memory={}", memory.as_u64())));
    if index > 0 {
        command
            .arg(format!("--join={listen}"))
            .arg("--secret-file")
            .arg(dir.join("node1").join(SECRET_FILE));
    }
    // In a group of its own a node gets Ctrl-C from here alone, so it is never taken for a crash.
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0);
    #[allow(unsafe_code, reason = "the nodes must stop even if this process is killed")]
    // SAFETY: the closure makes one system call, which is safe between fork and exec.
    unsafe {
        command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::TERM))?));
    }

    let mut process = command.spawn()?;
    let logs = Some(pass_on_logs(name.clone(), process.stderr.take().expect("it was piped")));
    let mut node = Node { address, process, logs };
    let output = node.process.stdout.take().expect("it was piped");
    if BufReader::new(output).read_line(&mut String::new())? == 0 {
        bail!("{name} could not start, for the reason above");
    }
    Ok(node)
}

fn pass_on_logs(name: String, logs: ChildStderr) -> JoinHandle<()> {
    thread::spawn(move || {
        for line in BufReader::new(logs).lines().map_while(Result::ok) {
            let _ = writeln!(std::io::stderr(), "{name}: {line}");
        }
    })
}

impl Node {
    fn ask_to_stop(&mut self) {
        // Once it has been waited for, its id may be another process's.
        if let Ok(None) = self.process.try_wait() {
            let _ = kill_process(Pid::from_child(&self.process), Signal::TERM);
        }
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.ask_to_stop();
        let _ = self.process.wait();
        self.logs.take().map(JoinHandle::join);
    }
}
