//! The leader's side of the repair of one unit:
//!
//! 1. Ask every replica for a page of its tree, and descend where the pages differ.
//! 2. At single rows, fetch the newest version from one replica and store it on those that lack it.
//! 3. If a replica fails, start again without it.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::time::Duration;

use futures_lite::future::or;
use futures_util::future::join_all;
use ringkv_env::Env;
use ringkv_wire::peer::{ControlReply, ControlRequest};
use ringkv_wire::repair::{
    Chunk, RepairReply, RepairRequest, SafePoint, Scope, Summary, TOP_LEVEL,
};
use ringkv_wire::state::State;
use ringkv_wire::status::{Health, RepairTally};
use ringkv_wire::{Conflicts, KeyRef, Row, Span, Timestamp, Tokens};

use super::compare::{differing_rows, differing_spans};
use crate::control::Control;
use crate::error::changed;
use crate::units::Unit;
use crate::view::{MemberIndex, View};

/// For one page from a busy, throttled shard.
const CALL_TIMEOUT: Duration = Duration::from_secs(30);
const SPANS_MAX: usize = 256;
/// Of the rows that are moved at once.
const BATCH_BYTES: usize = 1 << 20;
const HORIZONS_MAX: usize = 8;

/// How a session ended.
#[derive(Default)]
pub(in crate::control) struct Compared {
    /// The replicas that now agree, each with where it may have lost rows to damage.
    pub(in crate::control) replicas: BTreeMap<MemberIndex, Vec<Tokens>>,
    pub(in crate::control) tally: RepairTally,
    /// No replica has purged past this.
    pub(in crate::control) horizon: SafePoint,
    /// A replica lacked a state old enough to be purged. It may have built on what it had instead,
    /// and that may still be on its way to the others.
    pub(super) moved_old_state: bool,
}

impl Compared {
    /// Whether it took part, and has lost nothing of `tokens`.
    pub(in crate::control) fn is_sound(&self, member: MemberIndex, tokens: &[Tokens]) -> bool {
        self.replicas
            .get(&member)
            .is_some_and(|lost| lost.iter().all(|lost| lost.within(tokens).is_empty()))
    }
}

enum Setback {
    /// The replica at this place in the session is of no use.
    Failed(usize),
    Horizon(SafePoint),
}

struct Session<'a, E: Env> {
    control: &'a Control<E>,
    view: &'a View,
    scope: Scope,
    replicas: Vec<(MemberIndex, Vec<Tokens>)>,
    /// This node, if the unit is moving to it. Its lack of a row says nothing.
    newcomer: Option<MemberIndex>,
    tally: RepairTally,
    moved_old_state: bool,
    meter: Cell<u64>,
}

/// The rows to move, by the places of the replica that has them and of those that lack them.
#[derive(Default)]
struct Batch<'a> {
    wanted: BTreeMap<usize, BTreeMap<&'a [u8], Move>>,
    bytes: usize,
}

struct Move {
    to: Vec<usize>,
    /// It is not the row that is stored, but what deletes it.
    as_delete: bool,
}

impl<E: Env> Control<E> {
    /// Compares `tokens` of the unit among those of its replicas that are up, and this node if it is
    /// becoming one.
    pub(in crate::control) async fn compare_unit(
        &self,
        view: &View,
        unit: &Unit,
        tokens: &[Tokens],
    ) -> Compared {
        let _leading = self.repairs.leading.take(1).await;
        let horizon = self.state.get().ledger.floors.safe_point;
        let newcomer = view.place_of(self.identity.node).filter(|&me| unit.is_gained_by(me));
        let up = unit
            .replicas
            .iter()
            .chain(&newcomer)
            .filter(|&&replica| self.is_up(view.member(replica).id));
        let mut session = Session {
            control: self,
            view,
            scope: Scope { epoch: view.cluster.epoch, tables: unit.tables.clone(), horizon },
            newcomer,
            replicas: up.map(|&replica| (replica, Vec::new())).collect(),
            tally: RepairTally::default(),
            moved_old_state: false,
            meter: Cell::new(0),
        };
        let mut horizons = 0;
        // A move must hear of damage even from a replica that is alone.
        while session.replicas.len() > usize::from(unit.movers().is_empty()) {
            session.tally.rows_compared = 0;
            match session.descend(tokens.iter().map(|&it| it.into()).collect(), TOP_LEVEL).await {
                Ok(()) => break,
                Err(Setback::Failed(place)) => _ = session.replicas.remove(place),
                Err(Setback::Horizon(_)) if horizons == HORIZONS_MAX => session.replicas.clear(),
                Err(Setback::Horizon(horizon)) => {
                    (session.scope.horizon, horizons) = (horizon, horizons + 1);
                }
            }
        }
        let tally = RepairTally { bytes_sent: session.meter.get(), ..session.tally };
        Compared {
            replicas: session.replicas.into_iter().collect(),
            tally,
            horizon: session.scope.horizon,
            moved_old_state: session.moved_old_state,
        }
    }
}

impl<E: Env> Session<'_, E> {
    async fn descend(&mut self, mut spans: Vec<Span>, level: u8) -> Result<(), Setback> {
        while !spans.is_empty() {
            let some = &spans[..spans.len().min(SPANS_MAX)];
            let pages = self.summarize(some, level).await?;
            let reached = match level.checked_sub(1) {
                Some(below) => {
                    let (differing, reached) = differing_spans(some, &pages);
                    Box::pin(self.descend(differing, below)).await?;
                    reached
                }
                None => {
                    let (rows, reached) = differing_rows(&pages);
                    let mut batch = Batch::default();
                    for (cut, versions) in rows {
                        cut.key()
                            .into_iter()
                            .for_each(|key| self.plan(&mut batch, key, &versions, &pages));
                        if batch.bytes >= BATCH_BYTES {
                            self.send(std::mem::take(&mut batch)).await?;
                        }
                    }
                    self.send(batch).await.map(|()| reached)?
                }
            };
            Span::skip_to(&mut spans, reached);
        }
        Ok(())
    }

    async fn summarize(&mut self, spans: &[Span], level: u8) -> Result<Vec<Summary>, Setback> {
        let request = || RepairRequest::Summarize { spans: spans.to_vec(), level };
        let replies =
            join_all((0..self.replicas.len()).map(|place| self.ask(place, request()))).await;
        let mut pages = Vec::new();
        for (place, reply) in replies.into_iter().enumerate() {
            let RepairReply::Summary(page) = reply? else { return Err(Setback::Failed(place)) };
            let lost = &mut self.replicas[place].1;
            *lost = Tokens::ALL.within(&[&lost[..], &page.lost].concat());
            self.tally.rows_compared += if level == TOP_LEVEL { page.rows } else { 0 };
            pages.push(page);
        }
        Ok(pages)
    }

    /// Versions that may count go to every other replica, which merges them.
    fn plan<'a>(
        &self,
        batch: &mut Batch<'a>,
        key: KeyRef<'a>,
        versions: &[Option<&Chunk>],
        pages: &[Summary],
    ) {
        let is_sound = |place: usize| {
            Some(self.replicas[place].0) != self.newcomer
                && !pages[place].lost.iter().any(|lost| lost.contains(key.token()))
        };
        let is_remote = |place: usize| {
            self.view.member(self.replicas[place].0).id != self.control.identity.node
        };
        let newest = versions.iter().flatten().map(|version| version.timestamp).max();
        let places = 0..versions.len();
        let mut holders: Vec<_> =
            places.clone().filter_map(|place| Some((place, versions[place]?))).collect();
        let table = self.view.cluster.table(key.table());
        let is_lww = table.is_none_or(|table| table.spec.conflicts == Conflicts::Lww);
        holders.retain(|(_, version)| Some(version.timestamp) == newest || !is_lww);
        holders.sort_by_key(|&(place, version)| (version.hash, !is_sound(place), is_remote(place)));

        // All replicas had each row below the floor. If the sound ones have none, its delete has
        // been purged, and the damaged ones have lost that delete.
        let floor = table.map(|table| self.scope.horizon.floor(table));
        if newest < floor && !places.clone().any(is_sound) {
            return;
        }
        let as_delete = newest < floor
            && places.clone().all(|place| !is_sound(place) || versions[place].is_none());
        holders.dedup_by_key(|(_, version)| version.hash);
        for (source, version) in holders {
            let gets_it = |&place: &usize| {
                if as_delete { versions[place].is_some() } else { versions[place] != Some(version) }
            };
            let to = places.clone().filter(gets_it).collect();
            batch.wanted.entry(source).or_default().insert(key.bytes(), Move { to, as_delete });
            batch.bytes += version.row_bytes as usize;
        }
    }

    async fn send(&mut self, Batch { wanted, .. }: Batch<'_>) -> Result<(), Setback> {
        for (source, mut wanted) in wanted {
            // An answer leaves out what does not fit, as well as what cannot be read.
            while !wanted.is_empty() {
                let keys = wanted.keys().map(|key| key.to_vec()).collect();
                let rows = match self.ask(source, RepairRequest::Fetch(keys)).await? {
                    RepairReply::Rows(rows) if !rows.is_empty() => rows,
                    _ => return Err(Setback::Failed(source)),
                };
                let mut stores = BTreeMap::<_, Vec<_>>::new();
                for row in rows {
                    let row = Row::parse(row.into()).or(Err(Setback::Failed(source)))?;
                    let Move { to, as_delete } =
                        wanted.remove(row.view().key().bytes()).ok_or(Setback::Failed(source))?;
                    self.moved_old_state |= self.is_old_state(&row);
                    let row = if as_delete { delete_of(&row) } else { row };
                    to.into_iter().for_each(|place| {
                        stores.entry(place).or_default().push(row.view().bytes().to_vec())
                    });
                }
                self.store(stores).await?;
            }
        }
        Ok(())
    }

    fn is_old_state(&self, row: &Row) -> bool {
        let (row, now) = (row.view(), Timestamp(self.control.env.wall_micros()));
        let table = self.view.cluster.table(row.key().table()).filter(|_| row.kind().is_state());
        table.is_some_and(|table| row.timestamp() < now.earlier_by(table.spec.grace))
    }

    async fn store(&mut self, stores: BTreeMap<usize, Vec<Vec<u8>>>) -> Result<(), Setback> {
        self.tally.rows_sent += stores.values().map(|rows| rows.len() as u64).sum::<u64>();
        let calls =
            stores.into_iter().map(|(place, rows)| self.ask(place, RepairRequest::Store(rows)));
        join_all(calls).await.into_iter().try_for_each(|reply| reply.map(drop))
    }

    async fn ask(&self, place: usize, request: RepairRequest) -> Result<RepairReply, Setback> {
        let (control, member) = (self.control, self.view.member(self.replicas[place].0));
        let request = ControlRequest::Repair(self.scope.clone(), request);
        let call = async { Some(control.ask(member, request, CALL_TIMEOUT, &self.meter).await) };
        let death = control
            .gossiped
            .wait_for(|| (control.health(member.id) == Health::Down).then_some(None));
        match or(call, death).await {
            Some(ControlReply::Repair(RepairReply::Horizon(horizon))) => {
                Err(Setback::Horizon(horizon))
            }
            Some(ControlReply::Repair(reply)) => Ok(reply),
            Some(ControlReply::Failed(failure)) => {
                if failure != changed() {
                    tracing::warn!("a repair goes on without {}: {failure}", member.address);
                }
                Err(Setback::Failed(place))
            }
            _ => Err(Setback::Failed(place)),
        }
    }
}

/// What takes away exactly this version.
fn delete_of(row: &Row) -> Row {
    let (key, timestamp) = (row.view().key(), row.view().timestamp());
    State::of(row).map_or(Row::tombstone(key, timestamp), |mut state| {
        state.remove(None);
        state.to_row(key, timestamp)
    })
}
