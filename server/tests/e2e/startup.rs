//! Starting, joining and stopping, and the message for each way that can go wrong.

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use ringkv_client::blocking::Client;
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

use crate::harness::{BINARY, Cluster, Node, Process, Signal};
use crate::harness::{eventually, fresh_address, ringkv, temp_dir};

#[track_caller]
fn assert_refused(started: Result<(), String>, words: &[&str]) {
    let message = started.unwrap_err();
    assert!(words.iter().all(|word| message.contains(word)), "{message}");
}

fn start_with(node: &mut Node, flags: &[&str]) -> Result<(), String> {
    node.try_start(node.command().args(flags))
}

#[test]
fn a_port_in_use_is_named_with_its_flag() {
    let mut node = Node::new();
    for (offset, flag) in [(0, "--listen"), (1, "--peer-listen"), (2, "--http-listen")] {
        let address = node.port_above(offset);
        let _taken = TcpListener::bind(address).unwrap();
        assert_refused(start_with(&mut node, &[]), &[&address.to_string(), "in use", flag]);
    }
    assert!(!node.dir.join("node.state").exists());
}

#[test]
fn a_directory_serves_one_node_at_a_time() {
    let cluster = Cluster::start(1);
    let mut second = Node::new();
    let mut command = ringkv();
    command.arg("serve").arg("--dir").arg(&cluster.nodes[0].dir);
    assert_refused(second.try_start(&mut command), &["locked", "--dir"]);
    cluster.client().put("still", "serving").unwrap();
}

#[test]
fn a_kernel_that_denies_io_uring_is_named_with_the_fix() {
    let rules = [(libc::SYS_io_uring_setup, Vec::new())].into();
    let (deny, arch) = (SeccompAction::Errno(libc::EPERM as u32), std::env::consts::ARCH);
    let filter = SeccompFilter::new(rules, SeccompAction::Allow, deny, arch.try_into().unwrap());
    let filter = BpfProgram::try_from(filter.unwrap()).unwrap();
    // The filter binds one thread and the processes that it starts.
    let started = std::thread::spawn(move || {
        seccompiler::apply_filter(&filter).unwrap();
        start_with(&mut Node::new(), &[])
    });
    assert_refused(started.join().unwrap(), &["denies io_uring", "io_uring_disabled", "seccomp"]);
}

#[test]
fn bad_settings_are_refused_before_anything_is_founded() {
    let mut node = Node::new();
    assert_refused(start_with(&mut node, &["--secure", "--insecure-plaintext"]), &["neither"]);
    assert_refused(start_with(&mut node, &["--tls-cert=c"]), &["go together"]);
    assert_refused(
        start_with(&mut node, &["--tls-cert=c", "--tls-key=k", "--tls-ca=a"]),
        &["c: No such file"],
    );
    assert_refused(start_with(&mut node, &["--memory=512"]), &["too little", "2GiB"]);
    assert_refused(start_with(&mut node, &["--memory=64MiB"]), &["too little", "96.0 MiB"]);
    assert_refused(start_with(&mut node, &["--join=127.0.0.1:9"]), &["--secret-file"]);
    assert!(!node.dir.join("node.state").exists());
}

#[test]
fn a_config_file_gives_what_the_flags_leave_out() {
    let (mut node, files, http) = (Node::new(), temp_dir(), fresh_address());
    let path = files.path().join("node.toml");
    let flag = format!("--config={}", path.display());
    for (text, cause) in
        [("shard = 2", "\"shard\""), ("memory = 'lots'", "lots"), ("dir =", "line 1")]
    {
        fs::write(&path, text).unwrap();
        assert_refused(start_with(&mut node, &[&flag]), &["node.toml", cause]);
    }

    fs::write(
        &path,
        format!("\u{feff}shards = 4\r\nhttp_listen = '{http}'\r\nmemory = '512 mib'\r\n"),
    )
    .unwrap();
    start_with(&mut node, &[&flag]).unwrap();
    assert!(TcpListener::bind(http).is_err());
    let status = Client::connect(&node.address.to_string()).unwrap().status().unwrap();
    assert_eq!(status.nodes[0].report.as_ref().unwrap().shards, 1);
}

#[test]
fn a_join_needs_the_secret_and_an_address_of_its_own() {
    let (mut cluster, other) = (Cluster::start(2), Cluster::start(1));
    let secret = other.nodes[0].dir.join("cluster.secret");
    assert_eq!(fs::metadata(&secret).unwrap().permissions().mode() & 0o777, 0o600);
    let flags = [
        format!("--join={}", cluster.nodes[0].address),
        format!("--secret-file={}", secret.display()),
    ];
    assert_refused(start_with(&mut Node::new(), &[&flags[0], &flags[1]]), &["secrets differ"]);
    let mut founder = Node::new();
    founder.start();
    founder.stop();
    assert_refused(start_with(&mut founder, &[&flags[0], &flags[1]]), &["another cluster"]);

    let mut wiped = cluster.nodes.pop().unwrap();
    wiped.kill();
    fs::remove_dir_all(&wiped.dir).unwrap();
    assert_refused(wiped.try_join(&cluster.nodes[0]), &["an empty directory is a new node"]);
}

#[test]
fn nodes_that_join_at_once_all_become_members() {
    let cluster = Cluster::start(2);
    let mut joiners = [Node::new(), Node::new(), Node::new()];
    std::thread::scope(|scope| {
        for (joiner, member) in joiners.iter_mut().zip(cluster.nodes.iter().cycle()) {
            scope.spawn(|| joiner.try_join(member).unwrap());
        }
    });
    let client = cluster.client();
    client.put("k", "v").unwrap();
    assert_eq!(client.cluster().unwrap().full_members().count(), 5);
}

#[test]
fn half_a_directory_never_passes_for_an_empty_node() {
    let mut node = Node::new();
    node.start();
    node.stop();
    for name in ["node.state", "data"] {
        let (path, aside) = (node.dir.join(name), node.dir.join("aside"));
        fs::rename(&path, &aside).unwrap();
        assert_refused(start_with(&mut node, &[]), &[path.to_str().unwrap(), "missing"]);
        fs::rename(&aside, &path).unwrap();
    }
    node.start();
}

#[test]
fn a_node_may_change_its_address() {
    let mut alone = Cluster::start(1);
    alone.client().put("k", "v").unwrap();
    alone.nodes[0].stop();
    alone.nodes[0].address = fresh_address();
    alone.nodes[0].start();
    assert_eq!(alone.client().get("k").unwrap().unwrap().value, "v");

    let mut pair = Cluster::start(2);
    pair.nodes[1].stop();
    pair.nodes[1].address = fresh_address();
    pair.nodes[1].start();
    let client = pair.client();
    assert_eq!(client.cluster().unwrap().members[1].address, pair.nodes[1].address);
    client.put("k", "v").unwrap();
}

/// Run by root, this is the test that shows that no privilege is needed.
#[test]
fn dev_keeps_its_data_from_run_to_run_without_privileges() {
    const NOBODY: u32 = 65534;
    let (home, address) = (tempfile::tempdir_in("/var/tmp").unwrap(), fresh_address());
    let mut command = ringkv();
    if rustix::process::geteuid().is_root() {
        // Copied by another process, so that no thread here forks while holding it open to write.
        assert!(Command::new("cp").arg(BINARY).arg(home.path()).status().unwrap().success());
        chown(home.path(), Some(NOBODY), Some(NOBODY)).unwrap();
        command = Command::new(home.path().join("ringkv"));
        command.uid(NOBODY).gid(NOBODY);
    }
    command.args(["dev", "--shards=1", &format!("--listen={address}")]).current_dir(home.path());

    for (run, signal) in [Signal::INT, Signal::KILL].into_iter().enumerate() {
        let (mut dev, ready) = Process::start(&mut command, &home.path().join("log")).unwrap();
        let client = Client::connect(&address.to_string()).unwrap();
        assert_eq!(client.get("k").unwrap().is_some(), run > 0);
        client.put("k", "v").unwrap();

        dev.signal(signal);
        assert_eq!(dev.wait().success(), signal == Signal::INT);
        let pids: Vec<_> =
            ready.split("(pid ").skip(1).map(|rest| rest.split(')').next().unwrap()).collect();
        assert_eq!(pids.len(), 3, "{ready}");
        // A process that has ended has no `exe`, even before it is reaped.
        let runs = |pid: &&str| Path::new(&format!("/proc/{pid}/exe")).exists();
        eventually("the nodes stop", || (!pids.iter().any(runs)).then_some(()));
    }
}
