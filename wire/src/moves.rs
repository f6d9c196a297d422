//! Moves, which take slices from one set of replicas to another, and the orders that ask for them.
//!
//! All of it is a pure function of an epoch, so a dry run meets the same guards as the real thing.
//! Giving an order twice changes nothing more. Errors are for users.

use crate::forecast::shares_at_risk;
use crate::{Cluster, Level, Member, NodeId, Ownership, Replication, Table, TableId, TableSpec};

const THROTTLE_MIN: u64 = 1 << 10;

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
pub enum Move {
    Join { node: NodeId, replaces: Option<NodeId> },
    Drain(NodeId),
    Remove(NodeId),
    Alter { table: TableId, replicas: Replication },
}

/// What an operator may ask for.
#[derive(Clone, Debug, PartialEq, Eq, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub enum Order {
    Drain(NodeId),
    /// With `force` it goes ahead even if rows may be lost, or no majority is left.
    Remove {
        node: NodeId,
        force: bool,
    },
    /// The level changes at once, and the replicas by a move.
    Alter {
        table: TableId,
        replicas: Option<Replication>,
        consistency: Option<Level>,
    },
    Abort(Move),
    /// In bytes a second for each shard. `None` is no limit.
    Throttle(Option<u64>),
}

impl Move {
    pub fn joiner(&self) -> Option<NodeId> {
        if let Self::Join { node, .. } = self { Some(*node) } else { None }
    }

    pub fn leaver(&self) -> Option<NodeId> {
        match *self {
            Self::Join { replaces, .. } => replaces,
            Self::Drain(node) | Self::Remove(node) => Some(node),
            Self::Alter { .. } => None,
        }
    }

    /// The leaver, if it is dead.
    pub fn casualty(&self) -> Option<NodeId> {
        self.leaver().filter(|_| !matches!(self, Self::Drain(_)))
    }

    pub fn table(&self) -> Option<TableId> {
        if let Self::Alter { table, .. } = self { Some(*table) } else { None }
    }

    fn replicas_of(&self, wanted: TableId) -> Option<&Replication> {
        match self {
            Self::Alter { table, replicas } if *table == wanted => Some(replicas),
            _ => None,
        }
    }
}

impl Cluster {
    /// Those under way, and then those that wait.
    pub fn moves(&self) -> impl Iterator<Item = &Move> + Clone {
        self.moving.iter().chain(&self.queued)
    }

    /// The table's replicas once the moves under way have ended.
    #[inline]
    pub fn next_replicas<'a>(&'a self, table: &'a Table) -> &'a Replication {
        self.moving.iter().find_map(|it| it.replicas_of(table.id)).unwrap_or(&table.spec.replicas)
    }

    /// As a phrase, such as "the drain of 10.0.0.4:7400".
    pub fn describe(&self, step: &Move) -> String {
        let name = |id| self.name_of(id);
        match *step {
            Move::Join { node, replaces: None } => format!("the join of {}", name(node)),
            Move::Join { node, replaces: Some(old) } => {
                format!("the replacement of node {old} by {}", name(node))
            }
            Move::Drain(node) => format!("the drain of {}", name(node)),
            Move::Remove(node) => format!("the removal of {}", name(node)),
            Move::Alter { table, ref replicas } => {
                let table = self.table(table).map_or("", |table| &table.spec.name);
                format!("the change of table {table} to {replicas} replicas")
            }
        }
    }

    fn name_of(&self, id: NodeId) -> String {
        self.member(id).map_or(format!("node {id}"), |member| member.address.to_string())
    }

    pub fn obey(&mut self, order: &Order) -> Result<(), String> {
        match *order {
            Order::Drain(node) | Order::Remove { node, .. } if self.is_removed(node) => {}
            Order::Drain(node) => self.drain(node)?,
            Order::Remove { node, force } => self.remove(node, force)?,
            Order::Alter { table, ref replicas, consistency } => {
                self.alter(table, replicas.as_ref(), consistency)?
            }
            Order::Abort(Move::Remove(_)) => {
                return Err("a removal cannot be aborted, since the node is banned already".into());
            }
            Order::Abort(ref step) => self.cancel(|other| other == step),
            Order::Throttle(Some(..THROTTLE_MIN)) => {
                return Err("a throttle is at least 1KiB a second, or off".into());
            }
            Order::Throttle(limit) => self.throttle = limit,
        }
        Ok(())
    }

    /// Queues a join.
    pub fn admit(&mut self, joiner: &Member, replaces: Option<NodeId>) -> Result<(), String> {
        if self.member(joiner.id).is_some() || self.is_removed(joiner.id) {
            return Ok(());
        }
        // A joiner at its address is an earlier attempt, whose directory is gone.
        let earlier = Vec::from_iter(self.neighbours_of(joiner).map(|member| member.id));
        self.cancel(|step| step.joiner().is_some_and(|node| earlier.contains(&node)));
        if let Some(member) = self.neighbours_of(joiner).find(|member| Some(member.id) != replaces)
        {
            return Err(format!(
                "{} is the address of member {id}, and an empty directory is a new node; if that member has lost its disk add --replace {id}, and otherwise start it with its own directory",
                member.address,
                id = member.id
            ));
        }
        self.require_like_racks(joiner)?;
        let seat = replaces.map_or(Ok(joiner.id), |old| self.seat_of(old, joiner))?;
        let before = self.clone();
        self.members.push(Member { ownership: Ownership::Joining, seat, ..joiner.clone() });
        self.queued.push(Move::Join { node: joiner.id, replaces });
        self.require_no_loss(
            &before,
            "take it out with `ringkv node remove --force`, and join without --replace",
        )
    }

    /// The other nodes that have one of its addresses.
    pub fn neighbours_of(&self, node: &Member) -> impl Iterator<Item = &Member> {
        self.members.iter().filter(|it| {
            it.id != node.id
                && it.ownership != Ownership::Removed
                && (it.address == node.address || it.peer_address == node.peer_address)
        })
    }

    /// One that stood out would be a rack of its own, and get a copy of every row.
    fn require_like_racks(&self, joiner: &Member) -> Result<(), String> {
        let (datacenter, has_rack) =
            (&joiner.placement.datacenter, joiner.placement.rack.is_some());
        let mut others = self.members.iter().map(|member| &member.placement);
        match others.any(|it| it.datacenter == *datacenter && it.rack.is_some() != has_rack) {
            false => Ok(()),
            true if has_rack => {
                Err(format!("the nodes of datacenter {datacenter} have no racks; leave out --rack"))
            }
            true => Err(format!(
                "the nodes of datacenter {datacenter} have racks; give this one's with --rack"
            )),
        }
    }

    fn seat_of(&self, old: NodeId, joiner: &Member) -> Result<NodeId, String> {
        self.require_not_leaving(old)?;
        let old = self.full_member(old)?;
        match &old.placement.datacenter {
            same if *same == joiner.placement.datacenter => Ok(old.seat),
            other => Err(format!(
                "{} is in datacenter {other}, and so must its replacement be",
                old.address
            )),
        }
    }

    fn full_member(&self, id: NodeId) -> Result<&Member, String> {
        let member = self.full_members().find(|member| member.id == id);
        member.ok_or_else(|| {
            format!("{} is not a full member; see `ringkv status`", self.name_of(id))
        })
    }

    fn require_not_leaving(&self, node: NodeId) -> Result<(), String> {
        self.moves()
            .find(|step| step.leaver() == Some(node))
            .map_or(Ok(()), |step| Err(self.in_the_way(step)))
    }

    fn in_the_way(&self, step: &Move) -> String {
        format!("{} has yet to end; wait for it, or see `ringkv move abort`", self.describe(step))
    }

    fn require_no_loss(&self, before: &Self, advice: &str) -> Result<(), String> {
        let mut risks = shares_at_risk(self).into_iter().zip(shares_at_risk(before));
        risks.find(|(now, was)| now.1 > was.1).map_or(Ok(()), |((table, share), _)| {
            Err(format!(
                "without that node, {:.1}% of table {} has too few replicas left to be sure of every acknowledged write; bring a node back, or {advice}",
                100.0 * share, table.spec.name
            ))
        })
    }

    fn drain(&mut self, node: NodeId) -> Result<(), String> {
        if self.moves().all(|step| *step != Move::Drain(node)) {
            self.full_member(node)?;
            self.require_not_leaving(node)?;
            self.queued.push(Move::Drain(node));
            self.set_ownership(node, Ownership::Draining);
            self.require_enough_without(node)?;
        }
        Ok(())
    }

    /// Joins and lower counts that are still to come may be aborted, so they are not counted on.
    fn require_enough_without(&self, node: NodeId) -> Result<(), String> {
        let datacenter = &self.full_member(node)?.placement.datacenter;
        let staying = self.members.iter().filter(|member| member.ownership == Ownership::Member);
        let left = staying.filter(|member| member.placement.datacenter == *datacenter).count();
        for Table { id, spec } in &self.tables {
            let wanted =
                self.moves().filter_map(|step| step.replicas_of(*id)).chain([&spec.replicas]);
            let counts = wanted.flat_map(Replication::counts).filter(|it| it.0 == *datacenter);
            if let Some(count) =
                counts.map(|it| usize::from(it.1)).max().filter(|&count| count > left)
            {
                return Err(format!(
                    "that would leave {left} node(s) in datacenter {datacenter}, where table {0} keeps {count} replicas; add a node first, or lower the count with `ringkv table alter {0} --replicas`",
                    spec.name
                ));
            }
        }
        Ok(())
    }

    /// It starts at once, beside any move that is under way, since that may be waiting for this node.
    fn remove(&mut self, node: NodeId, force: bool) -> Result<(), String> {
        if self.full_member(node).is_err() {
            self.cancel(|step| step.joiner() == Some(node));
            return Ok(());
        }
        if self.full_members().count() == 1 {
            return Err("the last member cannot be removed".into());
        }
        let before = self.clone();
        self.cancel(|step| *step == Move::Drain(node));
        for step in self.moving.iter_mut().chain(&mut self.queued) {
            if let Move::Join { replaces, .. } = step {
                replaces.take_if(|old| *old == node);
            }
        }
        self.set_ownership(node, Ownership::Removed);
        self.removed.push(node);
        self.moving.push(Move::Remove(node));
        for leaver in before.moves().filter_map(Move::leaver) {
            if self.require_enough_without(leaver).is_err() {
                self.cancel(|step| *step == Move::Drain(leaver));
            }
        }
        let staying = self.clone();
        self.cancel(|step| matches!(step, Move::Alter { replicas, .. } if staying.resolve_replicas(replicas).is_err()));
        if force { Ok(()) } else { self.require_no_loss(&before, "add --force") }
    }

    fn alter(
        &mut self,
        table: TableId,
        replicas: Option<&Replication>,
        level: Option<Level>,
    ) -> Result<(), String> {
        let at = self.tables.iter().position(|it| it.id == table).ok_or("the table was dropped")?;
        let old = self.tables[at].spec.clone();
        let (consistency, pending) = (
            level.unwrap_or(old.consistency),
            self.moves().find(|step| step.table() == Some(table)).cloned(),
        );
        let coming =
            pending.as_ref().and_then(|step| step.replicas_of(table)).unwrap_or(&old.replicas);
        let replicas = replicas.map_or(Ok(coming.clone()), |it| self.resolve_replicas(it))?;
        for replicas in [&old.replicas, &replicas] {
            TableSpec { consistency, replicas: replicas.clone(), ..old.clone() }.validate()?;
        }
        if replicas != *coming {
            pending.map_or(Ok(()), |step| Err(self.in_the_way(&step)))?;
            self.queued.push(Move::Alter { table, replicas });
            for leaver in self.members.iter().filter(|it| it.ownership == Ownership::Draining) {
                self.require_enough_without(leaver.id)
                    .map_err(|_| self.in_the_way(&Move::Drain(leaver.id)))?;
            }
        }
        self.tables[at].spec.consistency = consistency;
        Ok(())
    }

    /// Takes back moves, whether or not they have begun. The old replicas have every write.
    pub fn cancel(&mut self, is_meant: impl Fn(&Move) -> bool) {
        let mut cancelled = Vec::from_iter(self.moving.extract_if(.., |step| is_meant(step)));
        cancelled.extend(self.queued.extract_if(.., |step| is_meant(step)));
        for step in cancelled {
            match step {
                Move::Join { node, .. } => self.members.retain(|member| member.id != node),
                Move::Drain(node) => self.set_ownership(node, Ownership::Member),
                Move::Remove(_) | Move::Alter { .. } => {}
            }
        }
    }

    /// Ends the moves under way.
    pub fn finish_moves(&mut self) {
        for step in std::mem::take(&mut self.moving) {
            step.joiner().into_iter().for_each(|node| self.set_ownership(node, Ownership::Member));
            if let Some(node) = step.leaver() {
                self.members.retain(|member| member.id != node);
                self.removed.extend((step != Move::Remove(node)).then_some(node));
            }
            for Table { id, spec } in &mut self.tables {
                step.replicas_of(*id)
                    .into_iter()
                    .for_each(|replicas| spec.replicas.clone_from(replicas));
            }
        }
    }

    fn set_ownership(&mut self, node: NodeId, ownership: Ownership) {
        self.members.iter_mut().filter(|it| it.id == node).for_each(|it| it.ownership = ownership);
    }
}
