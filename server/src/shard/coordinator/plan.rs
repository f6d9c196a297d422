//! Where a request goes in one epoch, and how it goes on when a move begins or ends under it.

use std::rc::Rc;
use std::time::Duration;

use ringkv_env::{Env, PlantedBug};
use ringkv_wire::message::{Failure, FailureKind};
use ringkv_wire::{Cluster, Conflicts, KeyRef, Level, NodeId, Replicas, Slice, Table, TableId};

use super::quorum::{Quorum, Seats};
use crate::error::{invalid, unavailable};
use crate::shard::Shard;
use crate::shard::peers::Routes;
use crate::view::MemberIndex;

/// While some node has yet to store the epoch that others route by.
const REROUTE_PAUSES_MS: [u64; 9] = [1, 1, 2, 4, 8, 16, 32, 64, 128];

/// Which of a row's replicas a request is about.
#[derive(Clone, Copy, Debug)]
pub(in crate::shard) enum Source {
    /// `None` is the table's own level.
    Level(Option<Level>),
    Replica(NodeId),
}

pub(in crate::shard) struct Plan<E: Env> {
    pub(super) routes: Rc<Routes<E>>,
    pub(super) source: Source,
    table: TableId,
    pub(super) conflicts: Conflicts,
    pub(super) slice: Slice,
    /// The owners, and then the nodes that the row is moving to.
    pub(super) replicas: Replicas,
    pub(super) owners: Seats,
    pub(super) needed: Quorum,
    /// Whether stand-ins count toward a write.
    pub(super) is_sloppy: bool,
    /// The replica that is this very shard, if one is.
    pub(super) local: Option<MemberIndex>,
}

impl<E: Env> Plan<E> {
    #[inline]
    pub(super) fn cluster(&self) -> &Cluster {
        &self.routes.view.cluster
    }

    /// None, if it is no replica.
    #[inline]
    pub(super) fn seat(&self, member: MemberIndex) -> Seats {
        self.replicas.iter().position(|&it| it == member).map_or(0, |at| 1 << at)
    }

    pub(super) fn seats(&self, members: &[MemberIndex]) -> Seats {
        members.iter().fold(0, |seats, &member| seats | self.seat(member))
    }

    #[inline]
    pub(super) fn all_seats(&self) -> Seats {
        (1 << self.replicas.len()) - 1
    }

    pub(in crate::shard) fn needs_a_peer(&self) -> bool {
        let own = self.routes.me.map_or(0, |me| self.seat(me));
        let may_stand_in = self.is_sloppy && own == 0;
        self.needed.lacking(own) > usize::from(may_stand_in)
    }

    pub(super) fn members_in(&self, seats: Seats) -> impl Iterator<Item = MemberIndex> {
        self.replicas.iter().enumerate().filter(move |(at, _)| seats >> at & 1 == 1).map(|it| *it.1)
    }

    /// Adds what `level` asks of one set of replicas. Says whether they can give it.
    #[inline]
    fn demand(&mut self, seats: Seats, level: Level) -> bool {
        let mut seats = seats;
        if level.is_local() {
            let local = self.members_in(seats).filter(|&member| !self.routes.is_remote(member));
            seats = self.seats(&Replicas::from_iter(local));
        } else if level == Level::EachQuorum {
            let routes = self.routes.clone();
            let groups = routes.view.by_datacenter(&Replicas::from_iter(self.members_in(seats)));
            groups.values().for_each(|group| self.needed.add(self.seats(group), level));
            return seats != 0;
        }
        self.needed.add(seats, level);
        let count = seats.count_ones() as usize;
        (1..=count).contains(&level.needed(count))
    }

    #[cold]
    fn add_next_owners(&mut self, next: &[MemberIndex], level: Level) {
        let gainers = Replicas::from_iter(next.iter().copied().filter(|&it| self.seat(it) == 0));
        self.replicas.extend(gainers);
        // A datacenter that is giving the table up must not keep the write to itself.
        if !self.demand(self.seats(next), level) && level.is_local() {
            self.demand(
                self.seats(next),
                if level == Level::LocalOne { Level::One } else { Level::Quorum },
            );
        }
    }

    #[cold]
    fn objection(&self, table: &Table, level: Level) -> Failure {
        let (needed, spec) = (level.needed(self.replicas.len()).max(1), &table.spec);
        let is_here = |it: &(_, u8)| &it.0 == self.routes.datacenter();
        match (self.source, self.routes.datacenter()) {
            (Source::Replica(node), _) => invalid(format!(
                "node {node} holds no replica of this key; `ringkv locate` lists those that do"
            )),
            (_, here) if level.is_local() && !spec.replicas.counts().iter().any(is_here) => {
                invalid(format!(
                    "table {} has no replicas in datacenter {here}, so {level} cannot be met there; use another level, or see `ringkv table alter --replicas`",
                    spec.name
                ))
            }
            _ if level == Level::Replicas(0) || needed > spec.replicas.total() => invalid(format!(
                "{level} replicas were asked for, and the table keeps {}",
                spec.replicas.total()
            )),
            _ => unavailable(format!(
                "{level} replicas were asked for, and the cluster has only {} nodes that hold the row",
                self.replicas.len()
            )),
        }
    }
}

impl<E: Env> Shard<E> {
    #[inline]
    pub(in crate::shard) fn plan(
        &self,
        key: KeyRef<'_>,
        source: Source,
    ) -> Result<Plan<E>, Failure> {
        self.note_request();
        key.verify_token()?;
        if key.table().is_index() {
            return Err(invalid("an index is read by lookups, and written with its rows"));
        }
        self.plan_of(key, source)
    }

    /// For a key that needs no vetting.
    #[inline]
    pub(super) fn plan_of(&self, key: KeyRef<'_>, source: Source) -> Result<Plan<E>, Failure> {
        self.plan_for(key.table(), key.token().slice(), source)
    }

    #[inline]
    pub(super) fn plan_for(
        &self,
        id: TableId,
        slice: Slice,
        source: Source,
    ) -> Result<Plan<E>, Failure> {
        let routes = self.routes.borrow();
        let view = &routes.view;
        let table = view.cluster.table(id).ok_or_else(|| {
            Failure::new(
                FailureKind::UnknownTable,
                "the table was dropped; see `ringkv table list`",
            )
        })?;
        let mut replicas = view.owners(table, slice);
        let (level, next) = match source {
            Source::Level(level) => {
                (level.unwrap_or(table.spec.consistency), view.next_owners(table, slice))
            }
            Source::Replica(node) => {
                replicas.retain(|member| view.member(*member).id == node);
                (Level::One, None)
            }
        };
        let mut plan = Plan {
            routes: routes.clone(),
            source,
            table: id,
            conflicts: table.spec.conflicts,
            slice,
            owners: (1 << replicas.len()) - 1,
            replicas,
            needed: Quorum::default(),
            is_sloppy: level == Level::SloppyQuorum,
            local: None,
        };
        if !plan.demand(plan.owners, level) {
            return Err(plan.objection(table, level));
        }
        if let Some(next) = next.filter(|_| !self.env.has_bug(PlantedBug::IgnoreNextOwners)) {
            plan.add_next_owners(&next, level);
        }
        let is_here =
            |me: &u16| plan.replicas.contains(me) && slice.shard(self.shards) == self.index;
        plan.local = routes.me.filter(is_here);
        Ok(plan)
    }

    /// Repeats `attempt` with a new plan for as long as it is misrouted, so that the beginning and
    /// the end of a move fail no request.
    #[inline]
    pub(super) async fn across_moves<T>(
        &self,
        plan: &Plan<E>,
        deadline: Duration,
        attempt: impl AsyncFn(&Plan<E>) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        match attempt(plan).await {
            Err(failure) if failure.kind == FailureKind::Misrouted => {
                Box::pin(self.reroute(plan, failure, deadline, attempt)).await
            }
            result => result,
        }
    }

    async fn reroute<T>(
        &self,
        plan: &Plan<E>,
        mut failure: Failure,
        deadline: Duration,
        attempt: impl AsyncFn(&Plan<E>) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let pauses = REROUTE_PAUSES_MS.into_iter().map(Duration::from_millis);
        for pause in pauses.take_while(|&pause| self.env.now() + pause < deadline) {
            self.notice_other_epoch();
            self.env.sleep(pause).await;
            match attempt(&self.plan_for(plan.table, plan.slice, plan.source)?).await {
                Err(again) if again.kind == FailureKind::Misrouted => failure = again,
                result => return result,
            }
        }
        Err(unavailable(failure.message))
    }
}
