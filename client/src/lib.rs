//! The native client of ringkv.

pub mod core;
mod error;
mod request;

pub use error::{Error, ErrorKind};
pub use request::{Entry, GetOptions, WriteOptions};
pub use ringkv_wire::message::{Health, NodeReport, NodeStatus, Status};
pub use ringkv_wire::{
    Cluster, Conflicts, Level, Member, NodeId, Ownership, Table, TableSpec, Timestamp,
};
