//! What nodes and clients must agree on, byte for byte: rows, frames, messages and placement.
//!
//! Nothing here does I/O or reads a clock.

mod access;
mod cluster;
mod forecast;
pub mod frame;
pub mod handshake;
mod hedge;
mod histogram;
mod ids;
pub mod json;
mod level;
pub mod limits;
pub mod message;
mod moves;
pub mod peer;
mod placement;
pub mod repair;
mod replication;
mod ring;
mod row;
mod span;
pub mod state;
pub mod status;
mod token;
pub mod vitals;

pub use access::{Credential, Grant};
pub use cluster::{Cluster, Conflicts, DEFAULT_TABLE, Member, Ownership, Table, TableSpec};
pub use forecast::{Shift, shares_at_risk, shifts};
pub use hedge::HedgeBudget;
pub use histogram::Histogram;
pub use ids::{ClusterId, Epoch, GrantId, NodeId, TableId, Timestamp, UnitId};
pub use level::Level;
pub use moves::{Move, Order};
pub use placement::{Name, Placement, Weight};
pub use replication::Replication;
pub use ring::{Replicas, Ring};
pub use row::{
    Digest, KeyRef, Kind, Row, RowError, RowFields, RowRef, decode_rows, encode_key, encode_rows,
    key_at, set_table,
};
pub use span::{Cut, Span};
pub use token::{Slice, Token, Tokens};
