//! One epoch of a cluster: its members and tables.

use std::fmt;
use std::net::SocketAddr;
use std::time::Duration;

use crate::limits::{REPLICAS_MAX, TABLE_NAME_BYTES_MAX};
use crate::{ClusterId, Epoch, Level, NodeId, Placement, TableId};

/// The table that every cluster has.
pub const DEFAULT_TABLE: &str = "default";
const GRACE_MIN: Duration = Duration::from_secs(1);
const GRACE_DEFAULT: Duration = Duration::from_secs(10 * 24 * 3600);

#[derive(
    Clone,
    Debug,
    PartialEq,
    Eq,
    rkyv::Archive,
    rkyv::Serialize,
    rkyv::Deserialize,
    serde::Serialize,
    serde::Deserialize,
)]
pub struct Cluster {
    pub id: ClusterId,
    pub epoch: Epoch,
    /// The last epoch in which slices changed hands. Replicas refuse requests from before it.
    pub placement_epoch: Epoch,
    pub members: Vec<Member>,
    /// Sorted by id.
    pub tables: Vec<Table>,
    /// Any lower id that is not in `tables` was dropped.
    pub next_table_id: TableId,
}

#[derive(
    Clone,
    Debug,
    PartialEq,
    Eq,
    rkyv::Archive,
    rkyv::Serialize,
    rkyv::Deserialize,
    serde::Serialize,
    serde::Deserialize,
)]
pub struct Member {
    pub id: NodeId,
    /// Where clients reach it.
    pub address: SocketAddr,
    pub peer_address: SocketAddr,
    pub ownership: Ownership,
    pub placement: Placement,
}

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    rkyv::Archive,
    rkyv::Serialize,
    rkyv::Deserialize,
    serde::Serialize,
    serde::Deserialize,
)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum Ownership {
    /// Known to the cluster, but it owns no slices and has no vote yet.
    Joining,
    Member,
}

#[derive(
    Clone,
    Debug,
    PartialEq,
    Eq,
    rkyv::Archive,
    rkyv::Serialize,
    rkyv::Deserialize,
    serde::Serialize,
    serde::Deserialize,
)]
pub struct Table {
    pub id: TableId,
    pub spec: TableSpec,
}

/// What the creator of a table chooses.
#[derive(
    Clone,
    Debug,
    PartialEq,
    Eq,
    rkyv::Archive,
    rkyv::Serialize,
    rkyv::Deserialize,
    serde::Serialize,
    serde::Deserialize,
)]
pub struct TableSpec {
    pub name: String,
    pub conflicts: Conflicts,
    pub replicas: u8,
    /// The level of requests that name none.
    pub consistency: Level,
    /// How old a write's timestamp may be when it arrives, and so how long deletes are remembered.
    pub grace: Duration,
}

/// How concurrent writes to one row are settled.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    rkyv::Archive,
    rkyv::Serialize,
    rkyv::Deserialize,
    serde::Serialize,
    serde::Deserialize,
)]
#[serde(rename_all = "kebab-case")]
pub enum Conflicts {
    /// The highest timestamp wins.
    #[default]
    Lww,
    /// Concurrent values are all kept, until a write that has seen them replaces them.
    Siblings,
    Counter,
    /// An add wins over a concurrent remove.
    Set,
}

impl Cluster {
    /// The first epoch: one member and the default table.
    pub fn found(id: ClusterId, founder: Member) -> Self {
        Self {
            id,
            epoch: Epoch(1),
            placement_epoch: Epoch(1),
            members: vec![founder],
            tables: vec![Table { id: TableId(1), spec: TableSpec::new(DEFAULT_TABLE) }],
            next_table_id: TableId(2),
        }
    }

    pub fn member(&self, id: NodeId) -> Option<&Member> {
        self.members.iter().find(|member| member.id == id)
    }

    /// The members that own slices and vote on the next epoch.
    pub fn full_members(&self) -> impl Iterator<Item = &Member> {
        self.members.iter().filter(|member| member.ownership == Ownership::Member)
    }

    pub fn joiner(&self) -> Option<&Member> {
        self.members.iter().find(|member| member.ownership == Ownership::Joining)
    }

    /// Finds a node as users name it: by client address or by id. The error is for users.
    pub fn member_named(&self, name: &str) -> Result<&Member, String> {
        let named = |m: &&Member| name.parse() == Ok(m.address) || name.parse() == Ok(m.id);
        self.members.iter().find(named).ok_or_else(|| {
            format!("no node is called {name:?}; `ringkv status` lists their addresses and ids")
        })
    }

    /// For an index, the table that it belongs to.
    #[inline]
    pub fn table(&self, id: TableId) -> Option<&Table> {
        let at = self.tables.binary_search_by_key(&id.base(), |table| table.id).ok()?;
        Some(&self.tables[at])
    }

    /// The error is for users.
    pub fn table_named(&self, name: &str) -> Result<&Table, String> {
        self.tables.iter().find(|table| table.spec.name == name).ok_or_else(|| {
            format!(
                "unknown table {name:?}; create it with `ringkv table create`, or pick one from `ringkv table list`"
            )
        })
    }
}

impl TableSpec {
    /// Three replicas, QUORUM, last-write-wins and ten days of grace.
    pub fn new(name: impl Into<String>) -> Self {
        let (conflicts, consistency) = Default::default();
        Self { name: name.into(), conflicts, replicas: 3, consistency, grace: GRACE_DEFAULT }
    }

    /// The error is for users.
    pub fn validate(&self) -> Result<(), String> {
        let Self { name, replicas, consistency, grace, .. } = self;
        let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte);
        if !(1..=TABLE_NAME_BYTES_MAX).contains(&name.len()) || !name.bytes().all(allowed) {
            return Err(format!(
                "a table name is 1 to {TABLE_NAME_BYTES_MAX} ASCII letters, digits, '_', '-' or '.'"
            ));
        }
        if !(1..=REPLICAS_MAX).contains(replicas) {
            return Err(format!("a table has 1 to {REPLICAS_MAX} replicas, not {replicas}"));
        }
        if *grace < GRACE_MIN {
            return Err(format!(
                "a grace of {grace:?} is too short for a write to arrive in; give at least 1s"
            ));
        }
        let replicas = usize::from(*replicas);
        if !(1..=replicas).contains(&consistency.needed(replicas)) {
            return Err(format!("consistency {consistency} cannot be met by {replicas} replicas"));
        }
        Ok(())
    }
}

impl Conflicts {
    /// The error is for users.
    pub fn require_indexes(self) -> Result<(), String> {
        match self {
            Self::Lww => Ok(()),
            _ => Err(format!("only lww tables have indexes, and this is a {self} table")),
        }
    }
}

impl fmt::Display for Ownership {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Joining => "JOINING",
            Self::Member => "MEMBER",
        })
    }
}

impl fmt::Display for Conflicts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Lww => "lww",
            Self::Siblings => "siblings",
            Self::Counter => "counter",
            Self::Set => "set",
        })
    }
}
