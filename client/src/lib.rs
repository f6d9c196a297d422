//! The native client of ringkv.
//!
//! [`Client`] is async, on tokio, and [`blocking::Client`] has the same operations without it.
//! Both send each request straight to a shard that holds its key, batch concurrent calls, fail
//! over between replicas and retry only what is safe. Make one for a process and clone it.
//!
//! ```
//! use ringkv_client::{Client, ErrorKind, Level, WriteOptions};
//!
//! # #[tokio::main]
//! # async fn main() -> Result<(), ringkv_client::Error> {
//! # let Ok(address) = std::env::var("RINGKV_TEST_ADDR") else { return Ok(()) };
//! let client = Client::connect(&address).await?; // such as "db1:7400,db2:7400"
//! client.put("greeting", "hello").await?;
//! assert_eq!(client.get("greeting").await?.unwrap().value, "hello");
//!
//! let options = WriteOptions { sort: b"2026-04-01", level: Some(Level::All), ..Default::default() };
//! match client.put_with("customer/7", "120.50", options).await {
//!     Ok(receipt) => println!("stored at {}", receipt.timestamp),
//!     Err(error) if error.kind() == ErrorKind::Unknown => println!("it may yet appear"),
//!     Err(error) => println!("not stored: {error}"),
//! }
//! # let read = ringkv_client::GetOptions { sort: options.sort, ..Default::default() };
//! # assert_eq!(client.get_with("customer/7", read).await?.unwrap().value, "120.50");
//! # Ok(())
//! # }
//! ```
//!
//! Programs with an event loop of their own can drive the [`core`] that both are built on,
//! directly or through [`sockets`].

#![warn(missing_docs)]

mod asynchronous;
pub mod blocking;
pub mod core;
mod credentials;
mod entry;
mod error;
mod operations;
mod request;
pub mod sockets;
pub mod system;
pub mod tuple;

pub use asynchronous::Client;
pub use credentials::Credentials;
pub use entry::Entry;
pub use error::{Error, ErrorKind, printable};
pub use request::{
    BatchRow, ConnectOptions, GetOptions, NodeOutcome, Page, PageOptions, Range, Receipt, Rows,
    TokenOptions, WriteOptions,
};
pub use ringkv_wire::state::{Change, Context, State};
pub use ringkv_wire::status::{Health, MoveProgress, NodeReport, NodeStatus, RepairTally, Status};
pub use ringkv_wire::{
    Cluster, Conflicts, Credential, Cut as Cursor, DEFAULT_TABLE, Grant, GrantId, Histogram, Level,
    Member, Move, Name, NodeId, Order, Ownership, Placement, Replication, Row, Shift, Table,
    TableId, TableSpec, Timestamp, decode_rows, encode_rows, json, limits, shares_at_risk, shifts,
    vitals,
};
