//! An unfinished operation: what it asks, and the attempts that are out for it.

use std::time::Duration;

use ringkv_wire::message::{self, Admin, Query, Stamping};
use ringkv_wire::state::Update;
use ringkv_wire::{
    Conflicts, DEFAULT_TABLE, Epoch, KeyRef, Kind, Level, NodeId, Row, Slice, Table, TableId,
    TableSpec, Timestamp, frame, set_table,
};
use smallvec::SmallVec;

use super::Request;

/// The id of an attempt's frame, which finds its operation without a search.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct AttemptId(pub(super) u64);

impl AttemptId {
    pub(super) fn new(key: usize, serial: u32) -> Self {
        Self(u64::from(serial) << 32 | key as u64)
    }

    pub(super) fn key(self) -> usize {
        self.0 as u32 as usize
    }
}

/// A request to one node that has not been answered.
#[derive(Clone, Copy, Debug)]
pub(super) struct Attempt {
    pub(super) id: AttemptId,
    pub(super) link: usize,
    pub(super) started_at: Duration,
    /// Where its frame ends in the link's stream. Until it is encoded it can be withdrawn.
    pub(super) stream_end: Option<u64>,
}

#[derive(Debug)]
pub(super) enum Work {
    Get {
        key: SmallVec<u8, 64>,
        level: Option<Level>,
        replica: Option<NodeId>,
        at_least: Timestamp,
    },
    Query {
        key: SmallVec<u8, 64>,
        level: Option<Level>,
        query: Box<Query>,
    },
    Write(Write),
    Locate(Slice),
    Describe,
    Admin(Box<Admin>),
}

#[derive(Debug)]
pub(super) struct Write {
    pub(super) row: Row,
    pub(super) level: Option<Level>,
    /// Never `Repeated`, which is how `Fresh` is sent once an attempt may have been.
    pub(super) stamping: Stamping,
    /// The clock's count when the row was stamped.
    pub(super) clock_corrections: u32,
    pub(super) skew_refused: bool,
    /// Set if its expiry must follow a correction of the clock.
    pub(super) ttl: Option<Duration>,
    /// Set in tables other than `lww`.
    pub(super) update: Option<Box<Update>>,
}

/// Whether the operation must see a new description of the cluster before it goes on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Refresh {
    NotAsked,
    /// Its attempts are `Describe` requests, which so get failover like any other.
    Wanted,
    Done,
}

/// An answer that rules out simply sending the same again. What follows from it depends on
/// whether any attempt was applied, so it is held until all have ended.
#[derive(Debug)]
pub(super) enum Objection {
    Stale { highest: Timestamp },
    ClockSkew,
    UnknownTable,
    Invalid,
    Forbidden,
}

pub(super) struct Operation<T> {
    pub(super) tag: T,
    pub(super) work: Work,
    /// `None` for the default table, to save an allocation.
    table: Option<Box<str>>,
    /// Set once its name is resolved.
    pub(super) table_id: Option<TableId>,
    pub(super) refresh: Refresh,
    pub(super) deadline: Duration,
    /// The node to ask before any other.
    pub(super) preferred: Option<NodeId>,

    pub(super) attempts: SmallVec<Attempt, 1>,
    /// An attempt that has ended may have changed something. This is never unset.
    pub(super) maybe_applied: bool,
    pub(super) objection: Option<Objection>,
    /// What a node last said against it.
    pub(super) cause: Option<Box<str>>,

    /// The nodes that declined it in this round: one bit each, by index modulo 64.
    pub(super) declined: u64,
    pub(super) rounds: u8,
    /// When the next round starts, if this one is over.
    pub(super) retry_at: Option<Duration>,
}

impl Work {
    /// What it counts against the queue's limit.
    pub(super) fn bytes(&self) -> usize {
        self.body().len()
    }

    pub(super) fn body(&self) -> &[u8] {
        match self {
            Self::Get { key, .. } | Self::Query { key, .. } => key,
            Self::Write(write) => write.row.view().bytes(),
            Self::Locate(_) | Self::Describe | Self::Admin(_) => &[],
        }
    }

    pub(super) fn key(&self) -> Option<KeyRef<'_>> {
        KeyRef::parse_prefix(self.body()).ok()
    }

    pub(super) fn is_local_in(&self, table: &TableSpec) -> bool {
        match self {
            Self::Get { replica: Some(_), .. }
            | Self::Locate(_)
            | Self::Describe
            | Self::Admin(_) => false,
            Self::Get { level, .. }
            | Self::Query { level, .. }
            | Self::Write(Write { level, .. }) => level.unwrap_or(table.consistency).is_local(),
        }
    }

    pub(super) fn set_table(&mut self, table: &Table) {
        if let Self::Get { key, .. } | Self::Query { key, .. } = self {
            set_table(key, table.id);
        } else if let Self::Write(write) = self
            && write.row.view().key().table() != table.id
        {
            write.row = write.row.clone().in_table(table.id);
            // The check that raised it looked at another table.
            if write.stamping == Stamping::Raised {
                write.stamping = Stamping::Fresh;
            }
        }
        // The node says what is wrong with a timestamp or a batch in such a table.
        if let Self::Write(write) = self
            && table.spec.conflicts != Conflicts::Lww
            && write.stamping == Stamping::Fresh
            && write.row.view().kind() != Kind::Batch
        {
            write.update.get_or_insert_default();
        }
    }

    /// It cannot be repeated safely: a second one would add to the first, or be judged against it.
    pub(super) fn is_unrepeatable(&self) -> bool {
        matches!(self, Self::Write(Write { update: Some(_), .. }))
            || matches!(self, Self::Admin(admin)
            if matches!(**admin, Admin::CreateTable(_) | Admin::DropTable { .. } | Admin::Revoke(_)))
    }

    /// It acts on the node asked, so no other will do.
    pub(super) fn is_for_one_node(&self) -> bool {
        matches!(self, Self::Admin(admin) if matches!(**admin, Admin::Flush | Admin::Vitals | Admin::Compact | Admin::Repair | Admin::AcceptLoss))
    }
}

impl<T> Operation<T> {
    pub(super) fn new(tag: T, work: Work, request: Request<'_>, deadline: Duration) -> Self {
        let (table, preferred) = match request {
            Request::Get { options, .. } => (options.table, options.replica),
            Request::Put { options, .. }
            | Request::Delete { options, .. }
            | Request::Batch { options, .. }
            | Request::Update { options, .. } => (options.table, None),
            Request::Page { options, .. } => (options.table, None),
            Request::Locate { table, .. } | Request::Restore { table, .. } => (table, None),
            Request::Flush(node)
            | Request::Compact(node)
            | Request::Repair(node)
            | Request::Vitals(node)
            | Request::AcceptLoss(node) => (DEFAULT_TABLE, Some(node)),
            _ => (DEFAULT_TABLE, None),
        };
        let refresh = match work {
            Work::Locate(_) | Work::Describe => Refresh::Wanted,
            _ => Refresh::NotAsked,
        };
        Self {
            tag,
            work,
            table: (table != DEFAULT_TABLE).then(|| table.into()),
            table_id: None,
            refresh,
            deadline,
            preferred,
            attempts: SmallVec::new(),
            maybe_applied: false,
            objection: None,
            cause: None,
            declined: 0,
            rounds: 0,
            retry_at: None,
        }
    }

    pub(super) fn table(&self) -> &str {
        self.table.as_deref().unwrap_or(DEFAULT_TABLE)
    }

    /// Whether its attempts, as it now makes them, change what callers can see.
    pub(super) fn is_change(&self) -> bool {
        self.refresh != Refresh::Wanted
            && (matches!(self.work, Work::Write(_))
                || self.work.is_unrepeatable()
                || matches!(&self.work, Work::Admin(admin) if matches!(**admin, Admin::Order(_) | Admin::Grant(_))))
    }

    /// Whether any attempt, ended or not, may change or have changed something.
    pub(super) fn may_be_applied(&self) -> bool {
        self.maybe_applied
            || self.is_change() && self.attempts.iter().any(|attempt| attempt.stream_end.is_some())
    }

    /// Appends the frame of an attempt that does not count as encoded yet.
    pub(super) fn encode(&self, out: &mut Vec<u8>, id: AttemptId, epoch: Epoch, now: Duration) {
        use message::Operation as Wire;
        let operation = match &self.work {
            _ if self.refresh == Refresh::Wanted => Wire::Describe,
            Work::Locate(_) | Work::Describe => Wire::Describe,
            &Work::Get { replica: Some(replica), .. } => Wire::GetFrom { replica },
            &Work::Get { level, at_least, .. } => Wire::Get { level, at_least },
            Work::Query { level, query, .. } => Wire::Query { level: *level, query: query.clone() },
            Work::Write(Write { level, update: Some(update), .. }) => {
                Wire::Update { level: *level, update: update.clone() }
            }
            &Work::Write(Write { level, stamping, .. }) => match stamping {
                Stamping::Fresh if self.may_be_applied() => {
                    Wire::Write { level, stamping: Stamping::Repeated }
                }
                _ => Wire::Write { level, stamping },
            },
            Work::Admin(admin) => Wire::Admin(admin.clone()),
        };
        let body = if operation == Wire::Describe { &[] } else { self.work.body() };
        // The node stops a little early, so that its account of what went wrong arrives in time.
        let left_ms = self.deadline.saturating_sub(now).as_millis() as u32;
        let timeout_ms = (left_ms - left_ms / 16).max(1);
        frame::encode(out, id.0, &message::Request { epoch, timeout_ms, operation }, body);
    }
}

pub(super) fn declined_bit(node: usize) -> u64 {
    1 << (node % 64)
}
