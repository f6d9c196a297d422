//! One epoch of a cluster: its members and tables.

use std::collections::BTreeSet;
use std::fmt;
use std::net::SocketAddr;
use std::time::Duration;

use crate::limits::TABLE_NAME_BYTES_MAX;
use crate::{
    ClusterId, Epoch, Grant, GrantId, Kind, Level, Move, Name, NodeId, Placement, Replication,
    TableId,
};

/// The table that every cluster has.
pub const DEFAULT_TABLE: &str = "default";
const THROTTLE_DEFAULT: u64 = 8 << 20;
/// It leaves room to count on without overflow.
const EPOCH_MAX: Epoch = Epoch(1 << 62);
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
    /// The last epoch in which a move began or ended, or a member left. A replica serves only
    /// coordinators that agree with it on this.
    pub placement_epoch: Epoch,
    pub members: Vec<Member>,
    /// Sorted by id.
    pub tables: Vec<Table>,
    /// Any lower id that is not in `tables` was dropped.
    pub next_table_id: TableId,
    /// The moves under way. They end together.
    pub moving: Vec<Move>,
    pub queued: Vec<Move>,
    /// Former members, which may never return.
    pub removed: Vec<NodeId>,
    /// The bytes a second that a node may take in during a move, for each of its shards.
    pub throttle: Option<u64>,
    /// Sorted by id.
    pub grants: Vec<Grant>,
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
    /// Decides its places on the ring. It is its id, or the seat of the node that it replaced.
    pub seat: NodeId,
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
    /// It has no vote, and owns slices only once its move has ended.
    Joining,
    Member,
    Draining,
    /// Gone for good. It keeps its places on the ring until others hold its slices.
    Removed,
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
    pub replicas: Replication,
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
        let replicas = Replication::Per(vec![(founder.placement.datacenter.clone(), 3)]);
        Self {
            id,
            epoch: Epoch(1),
            placement_epoch: Epoch(1),
            members: vec![founder],
            tables: vec![Table {
                id: TableId(1),
                spec: TableSpec { replicas, ..TableSpec::new(DEFAULT_TABLE) },
            }],
            next_table_id: TableId(2),
            moving: Vec::new(),
            queued: Vec::new(),
            removed: Vec::new(),
            throttle: Some(THROTTLE_DEFAULT),
            grants: Vec::new(),
        }
    }

    /// Checks what rings, lookups and the next epoch rely on, for one from a peer or a disk.
    pub fn validate(&self) -> Result<(), String> {
        let Self { epoch, members, tables, next_table_id, .. } = self;
        let ids = BTreeSet::from_iter(members.iter().map(|member| member.id));
        let table_ids = tables.iter().map(|table| table.id).chain([*next_table_id]);
        let mut replicas = tables.iter().flat_map(|it| [&it.spec.replicas, self.next_replicas(it)]);
        let fault = if *epoch > EPOCH_MAX {
            "too high a number"
        } else if self.full_members().next().is_none() {
            "no full member"
        } else if ids.len() < members.len() || members.len() > usize::from(u16::MAX) {
            "a member twice, or too many"
        } else if !members.iter().all(|member| member.placement.weight.is_valid()) {
            "a member whose weight is out of range"
        } else if next_table_id.is_index() || !table_ids.is_sorted_by(|a, b| a < b) {
            "table ids that are out of order"
        } else if replicas.any(|it| it.counts().is_empty() || it.validate().is_err()) {
            "a table whose replicas are out of range"
        } else {
            return Ok(());
        };
        Err(format!("epoch {epoch} is unusable: it has {fault}"))
    }

    pub fn member(&self, id: NodeId) -> Option<&Member> {
        self.members.iter().find(|member| member.id == id)
    }

    /// The members that own slices and vote on the next epoch.
    pub fn full_members(&self) -> impl Iterator<Item = &Member> {
        self.members
            .iter()
            .filter(|member| matches!(member.ownership, Ownership::Member | Ownership::Draining))
    }

    #[inline]
    pub fn grant(&self, id: GrantId) -> Option<&Grant> {
        self.grants.binary_search_by_key(&id, |grant| grant.id).ok().map(|at| &self.grants[at])
    }

    pub fn is_removed(&self, id: NodeId) -> bool {
        self.removed.contains(&id)
    }

    /// Those of the full members, in order.
    pub fn datacenters(&self) -> Vec<&Name> {
        let names = self.full_members().map(|member| &member.placement.datacenter);
        Vec::from_iter(BTreeSet::from_iter(names))
    }

    /// `spec` as this cluster would store it. The error is for users.
    pub fn resolve(&self, spec: &TableSpec) -> Result<TableSpec, String> {
        let spec = TableSpec { replicas: self.resolve_replicas(&spec.replicas)?, ..spec.clone() };
        spec.validate().map(|()| spec)
    }

    /// Rows put in a datacenter whose last nodes are leaving would leave with them.
    pub(crate) fn resolve_replicas(&self, replicas: &Replication) -> Result<Replication, String> {
        let staying = self.members.iter().filter(|member| member.ownership == Ownership::Member);
        replicas.resolve(&Vec::from_iter(BTreeSet::from_iter(
            staying.map(|it| &it.placement.datacenter),
        )))
    }

    /// Finds a node as users name it: by client address or by id. Where a node is being replaced
    /// at its own address, that names the newer one. The error is for users.
    pub fn member_named(&self, name: &str) -> Result<&Member, String> {
        let named = |m: &&Member| name.parse() == Ok(m.address) || name.parse() == Ok(m.id);
        self.members.iter().rfind(named).ok_or_else(|| {
            format!("no node is called {name:?}; `ringkv status` lists their addresses and ids")
        })
    }

    /// As [`Cluster::member_named`], but where two share an address it gives the full member.
    pub fn full_member_named(&self, name: &str) -> Result<&Member, String> {
        let named = self.full_members().find(|member| name.parse() == Ok(member.address));
        named.map_or_else(|| self.member_named(name), Ok)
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

impl Member {
    /// A full member with the default placement.
    pub fn new(id: NodeId, address: SocketAddr, peer_address: SocketAddr) -> Self {
        let (ownership, placement) = (Ownership::Member, Placement::default());
        Self { id, address, peer_address, ownership, placement, seat: id }
    }
}

impl TableSpec {
    /// Three replicas in each datacenter, QUORUM, last-write-wins and ten days of grace.
    pub fn new(name: impl Into<String>) -> Self {
        let (conflicts, consistency) = Default::default();
        Self { name: name.into(), conflicts, replicas: 3.into(), consistency, grace: GRACE_DEFAULT }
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
        replicas.validate()?;
        if *grace < GRACE_MIN {
            return Err(format!(
                "a grace of {grace:?} is too short for a write to arrive in; give at least 1s"
            ));
        }
        let replicas = replicas.total();
        if !(1..=replicas).contains(&consistency.needed(replicas)) {
            return Err(format!("consistency {consistency} cannot be met by {replicas} replicas"));
        }
        Ok(())
    }
}

impl Conflicts {
    /// Of such a table's live rows.
    pub fn kind(self) -> Kind {
        match self {
            Self::Lww => Kind::Value,
            Self::Siblings => Kind::Siblings,
            Self::Counter => Kind::Counter,
            Self::Set => Kind::Set,
        }
    }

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
            Self::Draining => "DRAINING",
            Self::Removed => "REMOVED",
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
