//! The ways in which one epoch may differ from the last.

use ringkv_wire::limits::{GRANTS_MAX, TABLES_MAX};
use ringkv_wire::message::Failure;
use ringkv_wire::{
    Cluster, Epoch, Grant, GrantId, Member, Move, NodeId, Order, Table, TableId, TableSpec,
};

use crate::error::{changed, invalid};

#[derive(Clone, Debug)]
pub(super) enum Change {
    CreateTable(TableSpec),
    DropTable(TableId),
    Order(Order),
    Grant(Grant),
    Revoke(GrantId),
    /// Makes a node JOINING, and queues its move.
    Admit {
        joiner: Member,
        replaces: Option<NodeId>,
    },
    /// Gives a member the addresses of this one.
    Readdress(Member),
    Start(Move),
    /// Ends the moves of this placement.
    Finish(Epoch),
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
                let spec = current.resolve(spec).map_err(invalid)?;
                next.tables.push(Table { id: current.next_table_id, spec });
                next.next_table_id.0 += 1;
            }
            Self::DropTable(id) => {
                next.tables.retain(|table| table.id != *id);
                next.grants.retain(|grant| grant.table != Some(*id));
                next.cancel(|step| step.table() == Some(*id));
            }
            Self::Grant(grant) => {
                match current.grants.binary_search_by_key(&grant.id, |it| it.id) {
                    Ok(at) if current.grants[at] == *grant => {}
                    Ok(_) => return Err(invalid("another token has this id; try again")),
                    Err(_)
                        if grant
                            .table
                            .is_some_and(|id| id.is_index() || current.table(id).is_none()) =>
                    {
                        return Err(invalid("the table was dropped; see `ringkv table list`"));
                    }
                    Err(_) if current.grants.len() >= GRANTS_MAX => {
                        return Err(invalid(format!(
                            "a cluster has at most {GRANTS_MAX} tokens; revoke one"
                        )));
                    }
                    Err(at) => next.grants.insert(at, grant.clone()),
                }
            }
            Self::Revoke(id) => next.grants.retain(|grant| grant.id != *id),
            Self::Order(order) => next.obey(order).map_err(invalid)?,
            Self::Admit { joiner, replaces } => next.admit(joiner, *replaces).map_err(invalid)?,
            Self::Readdress(moved) => {
                require_free_address(current, moved).map_err(invalid)?;
                for member in next.members.iter_mut().filter(|member| member.id == moved.id) {
                    (member.address, member.peer_address) = (moved.address, moved.peer_address);
                }
            }
            Self::Start(step) => {
                // A move may be waiting for the very node that this one replaces.
                if !current.moving.is_empty() && step.casualty().is_none() {
                    return Err(changed());
                }
                next.moving.extend(next.queued.extract_if(.., |other| other == step));
            }
            Self::Finish(placement_epoch) if *placement_epoch == current.placement_epoch => {
                next.finish_moves()
            }
            Self::Finish(_) => return Err(changed()),
        }
        // Plans and units name members by their places in the list.
        let keeps_places =
            current.members.iter().zip(&next.members).filter(|(a, b)| a.id == b.id).count();
        if next.moving != current.moving || keeps_places < current.members.len() {
            next.placement_epoch = next.epoch;
        }
        next.validate().map_err(invalid)?;
        Ok(next)
    }

    /// Whether `cluster` already is as this change would make it.
    pub(super) fn holds_in(&self, cluster: &Cluster) -> bool {
        match self {
            Self::CreateTable(spec) => cluster
                .resolve(spec)
                .is_ok_and(|spec| cluster.tables.iter().any(|table| table.spec == spec)),
            Self::Start(step) => !cluster.queued.contains(step),
            Self::Finish(placement_epoch) => *placement_epoch != cluster.placement_epoch,
            _ => self
                .apply(cluster)
                .is_ok_and(|next| Cluster { epoch: cluster.epoch, ..next } == *cluster),
        }
    }
}

pub(super) fn require_free_address(cluster: &Cluster, node: &Member) -> Result<(), String> {
    cluster.neighbours_of(node).next().map_or(Ok(()), |member| {
        Err(format!(
            "{} is the address of member {}; pick another with --listen",
            member.address, member.id
        ))
    })
}
