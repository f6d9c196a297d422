//! The ways in which one epoch may differ from the last.

use ringkv_wire::limits::TABLES_MAX;
use ringkv_wire::message::Failure;
use ringkv_wire::{Cluster, Epoch, Member, NodeId, Ownership, Table, TableId, TableSpec};

use crate::error::{invalid, unavailable};

#[derive(Clone, Debug)]
pub(super) enum Change {
    CreateTable(TableSpec),
    DropTable(TableId),
    /// Makes a node JOINING, which stops every empty shard from serving.
    Admit(Member),
    /// Makes the joiner a member, if the cluster is still in the epoch that was seen to be empty.
    Promote {
        joiner: NodeId,
        seen_empty_in: Epoch,
    },
    Dismiss {
        joiner: NodeId,
    },
}

impl Change {
    /// The epoch after `current`.
    pub(super) fn apply(&self, current: &Cluster) -> Result<Cluster, Failure> {
        let mut next = Cluster { epoch: current.epoch.next(), ..current.clone() };
        match self {
            Self::CreateTable(spec) => {
                if current.table_named(&spec.name).is_ok() {
                    let name = &spec.name;
                    return Err(invalid(format!(
                        "table {name:?} exists; drop it or pick another name"
                    )));
                }
                if current.tables.len() >= TABLES_MAX {
                    return Err(invalid(format!(
                        "a cluster has at most {TABLES_MAX} tables; drop one"
                    )));
                }
                next.tables.push(Table { id: current.next_table_id, spec: spec.clone() });
                next.next_table_id.0 += 1;
            }
            Self::DropTable(id) => next.tables.retain(|table| table.id != *id),
            Self::Admit(joiner) => {
                if current.joiner().is_some() || current.member(joiner.id).is_some() {
                    return Err(unavailable("another join is under way"));
                }
                check_joiner(current, joiner)?;
                next.members.push(Member { ownership: Ownership::Joining, ..joiner.clone() });
            }
            Self::Promote { joiner, seen_empty_in } => {
                let member = next.members.iter_mut().find(|member| member.id == *joiner);
                let member = member.filter(|_| current.epoch == *seen_empty_in);
                member.ok_or_else(|| unavailable("the cluster changed meanwhile"))?.ownership =
                    Ownership::Member;
                next.placement_epoch = next.epoch;
            }
            Self::Dismiss { joiner } => {
                next.members.retain(|member| {
                    member.id != *joiner || member.ownership != Ownership::Joining
                });
            }
        }
        Ok(next)
    }

    /// Whether `cluster` already is as this change would make it.
    pub(super) fn holds_in(&self, cluster: &Cluster) -> bool {
        match self {
            Self::CreateTable(spec) => cluster.tables.iter().any(|table| table.spec == *spec),
            Self::DropTable(id) => cluster.table(*id).is_none(),
            Self::Admit(joiner) => cluster.member(joiner.id).is_some(),
            Self::Promote { joiner, .. } => {
                cluster.full_members().any(|member| member.id == *joiner)
            }
            Self::Dismiss { joiner } => cluster.joiner().is_none_or(|member| member.id != *joiner),
        }
    }
}

pub(super) fn check_joiner(cluster: &Cluster, joiner: &Member) -> Result<(), Failure> {
    // One that stood out would be a rack of its own, and get a copy of every row.
    let has_racks = cluster.full_members().any(|member| member.placement.rack.is_some());
    if has_racks != joiner.placement.rack.is_some() {
        return Err(invalid(match has_racks {
            true => "its nodes have racks; give this one's with --rack",
            false => "its nodes have no racks; leave out --rack, or found the cluster with one",
        }));
    }
    let clashes = |member: &&Member| {
        member.id != joiner.id
            && (member.address == joiner.address || member.peer_address == joiner.peer_address)
    };
    cluster.full_members().find(clashes).map_or(Ok(()), |member| {
        Err(invalid(format!(
            "{} is the address of member {}, and an empty directory is a new node; start that member with its own directory, or pick another --listen address",
            member.address, member.id
        )))
    })
}
