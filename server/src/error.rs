//! Why a node cannot start, and shorthands for why a request failed.

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;

use ringkv_wire::message::{Failure, FailureKind};

#[derive(Debug, thiserror::Error)]
pub enum NodeError {
    #[error("{0}")]
    Settings(String),
    #[error("cannot listen for {whom} on {address}: {source}; {}", listen_advice(.source, .flag))]
    Listen { whom: &'static str, flag: &'static str, address: SocketAddr, source: io::Error },
    #[error("{}: {source}", .path.display())]
    File { path: PathBuf, source: io::Error },
    #[error(
        "{} is missing, though the rest of the data directory is there; put it back, or move the directory away to start as a new node",
        .0.display()
    )]
    Incomplete(PathBuf),
    #[error(
        "{}: {source}; it holds the node's identity, so check the disk or put back a copy of it",
        .path.display()
    )]
    StateUnreadable { path: PathBuf, source: io::Error },
    #[error("cannot join the cluster: {0}")]
    Join(String),
    #[error(
        "this node was removed from its cluster and may not return; to use this machine again, empty its directory and start it with --join"
    )]
    Removed,
    #[error(
        "this directory is an old copy: its peers know a later state of this node, so it may lack writes and deletes that were acknowledged. Put back the newest directory, or empty this one and start with --join and --replace. If this is the newest and a copy has run since, or the whole cluster is to run from copies, start once with --accept-old-copy"
    )]
    OldCopy,
    #[error("this node's join was aborted; start it again to join anew")]
    JoinAborted,
    #[error("{0}")]
    BadEpoch(String),
    #[error(transparent)]
    Storage(#[from] ringkv_engine::Error),
    #[error("a core of this node has stopped")]
    CoreGone,
}

impl From<NodeError> for Failure {
    fn from(error: NodeError) -> Self {
        unavailable(error.to_string())
    }
}

fn listen_advice(error: &io::Error, flag: &str) -> String {
    match error.kind() {
        io::ErrorKind::AddrInUse => {
            format!("stop what uses that port, or pick another with {flag}")
        }
        _ => format!("give {flag} an address of this machine and a port above 1023"),
    }
}

pub(crate) fn invalid(message: impl Into<String>) -> Failure {
    Failure::new(FailureKind::Invalid, message)
}

pub(crate) fn unavailable(message: impl Into<String>) -> Failure {
    Failure::new(FailureKind::Unavailable, message)
}

pub(crate) fn changed() -> Failure {
    unavailable("the cluster has just changed; try again")
}

pub(crate) fn misrouted() -> Failure {
    Failure::new(FailureKind::Misrouted, "a move has just begun or ended; try again")
}

pub(crate) fn unknown(message: impl Into<String>) -> Failure {
    Failure::new(FailureKind::Unknown, message)
}

/// `queue` names the limit that was reached.
pub(crate) fn overloaded(queue: &str) -> Failure {
    let message =
        format!("overloaded: too many {queue}; slow down, or give the node more --memory");
    Failure::new(FailureKind::Overloaded, message)
}

/// For an engine error that changed nothing.
pub(crate) fn declined(error: &ringkv_engine::Error) -> Failure {
    let kind = if error.is_overload() { FailureKind::Overloaded } else { FailureKind::Unavailable };
    Failure::new(kind, error.to_string())
}
