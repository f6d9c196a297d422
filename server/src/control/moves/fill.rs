//! Brings units to their next replicas.
//!
//! A write that was acknowledged before the move is on W of the N old replicas, so any N-W+1 of them
//! include one that has it. Each has stored the move's epoch before it is compared, so a later write
//! needs the new replicas anyway.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use ringkv_env::{Budget, Env, PlantedBug};
use ringkv_wire::limits::PAGE_BYTES;
use ringkv_wire::message::{Failure, FailureKind};
use ringkv_wire::peer::Stream;
use ringkv_wire::{Level, Move, Slice, Span, Token, Tokens};

use crate::control::Control;
use crate::error::{changed, unavailable};
use crate::mail::{Duty, Intake};
use crate::units::Unit;
use crate::view::{MemberIndex, View};

/// How many units a node takes in at once.
const STREAMS_MAX: usize = 8;
const SPANS_MAX: usize = 256;
/// For each shard. Under a throttle pages are small, so that requests never wait long behind one,
/// and few, since each takes a sync.
const PAGES_PER_SECOND: u64 = 96;
/// From another datacenter, where each page costs a long round trip.
const FAR_PAGES_PER_SECOND: u64 = 64;
const PAGE_BYTES_MIN: u64 = 1024;
const PAUSE_MIN: Duration = Duration::from_millis(2);
const PAUSE_MAX: Duration = Duration::from_secs(1);

/// Why the members that `has` picks are too few to make up a unit's history, if they are.
pub(in crate::control) fn require_sources(
    view: &View,
    unit: &Unit,
    has: impl Fn(MemberIndex) -> bool,
) -> Result<(), Failure> {
    let is_dead =
        |member| view.cluster.moves().any(|step| step.casualty() == Some(view.member(member).id));
    for old in view.by_datacenter(&unit.replicas).values() {
        // Only a forced removal leaves fewer.
        let living = Vec::from_iter(old.iter().copied().filter(|&member| !is_dead(member)));
        require(
            view,
            &living,
            living.len().min(old.len() - Level::Quorum.needed(old.len()) + 1),
            &has,
        )?;
    }
    Ok(())
}

fn require(
    view: &View,
    members: &[MemberIndex],
    needed: usize,
    has: impl Fn(MemberIndex) -> bool,
) -> Result<(), Failure> {
    let lacking = Vec::from_iter(
        members.iter().filter(|&&it| !has(it)).map(|&it| view.member(it).address.to_string()),
    );
    match members.len() - lacking.len() >= needed {
        true => Ok(()),
        false => Err(unavailable(format!(
            "it needs {}, which is down or damaged; bring a node that is down back or remove it, and for damage that cannot heal see `ringkv repair --accept-loss`",
            lacking.join(" or ")
        ))),
    }
}

/// `is_there` picks those that take part, and `is_sound` those of them that have lost nothing.
fn require_company(
    view: &View,
    unit: &Unit,
    is_there: impl Fn(MemberIndex) -> bool,
    is_sound: impl Fn(MemberIndex) -> bool,
) -> Result<(), Failure> {
    require_sources(view, unit, &is_sound)?;
    // Writes below a quorum may be on the leaver alone.
    let is_draining =
        |&member: &MemberIndex| view.cluster.moving.contains(&Move::Drain(view.member(member).id));
    unit.replicas
        .iter()
        .copied()
        .filter(is_draining)
        .try_for_each(|leaver| require(view, &[leaver], 1, &is_there))?;
    // Other newcomers see to themselves, and the move waits for them.
    let will_hold = |member| unit.is_gained_by(member) || is_there(member);
    view.by_datacenter(&unit.next)
        .values()
        .try_for_each(|new| require(view, new, Level::Quorum.needed(new.len()), will_hold))
}

impl<E: Env> Control<E> {
    pub(super) async fn keep_filling(self: Rc<Self>) {
        loop {
            let has_work =
                |view: &Arc<View>| view.releasing.is_none() && !self.units_left(view).is_empty();
            let view = self.installed.wait_for(|| Some(self.view()).filter(has_work)).await;
            self.moves.began.set((self.env.now(), self.slices_done(&view)));
            self.moves.next_page_at.take();
            let mut pause = PAUSE_MIN;
            while self.is_current(&view) && !self.fill_round(&view).await {
                self.rest_in(&view, self.env.now() + pause).await;
                pause = PAUSE_MAX.min(2 * pause);
            }
            self.moves.waiting_for.take();
        }
    }

    pub(super) fn is_current(&self, view: &View) -> bool {
        self.view().cluster.epoch == view.cluster.epoch
    }

    /// Sleeps, but not past the end of the view's epoch.
    pub(super) async fn rest_in(&self, view: &View, until: Duration) {
        self.env.before(until, self.installed.wait_until(|| !self.is_current(view))).await;
    }

    /// Tries each unit that is left once. Says whether none is left now.
    async fn fill_round(&self, view: &View) -> bool {
        let (units, setback) =
            (RefCell::new(self.units_left(view).into_iter()), RefCell::new(None));
        let next = || units.borrow_mut().next().filter(|_| self.is_current(view));
        // Streams that share a throttle end together, and their comparisons would come as one burst.
        let comparisons =
            Budget::new(view.cluster.throttle.map_or(STREAMS_MAX, |_| self.shards.count().into()));
        let stream = async |_| {
            while let Some(unit) = next() {
                if let Err(failure) = self.fill(view, unit, &comparisons).await {
                    setback.replace(Some(failure));
                }
            }
        };
        join_all((0..STREAMS_MAX).map(stream)).await;
        let setback = setback.into_inner();
        let lasting = setback.as_ref().filter(|failure| failure.kind != FailureKind::Misrouted);
        self.moves.waiting_for.replace(lasting.map(|failure| failure.message.clone()));
        setback.is_none()
    }

    async fn fill(&self, view: &View, unit: &Unit, comparisons: &Budget) -> Result<(), Failure> {
        let me = view.place_of(self.identity.node).expect("it is one of the unit's movers");
        if unit.is_gained_by(me) {
            self.copy(view, unit, me).await?;
        }
        if !self.env.has_bug(PlantedBug::TrustOneSource) {
            let _turn = comparisons.take(1).await;
            let is_up = |member| self.is_up(view.member(member).id);
            require_company(view, unit, is_up, is_up)?;
            let compared = self.compare_unit(view, unit, &unit.tokens).await;
            self.moves.streamed_bytes.update(|bytes| bytes + compared.tally.bytes_sent);
            let is_sound = |member| compared.is_sound(member, &unit.tokens);
            require_company(
                view,
                unit,
                |member| compared.replicas.contains_key(&member),
                is_sound,
            )?;
            require(view, &[me], 1, is_sound)?;
            self.adopt_floor(compared.horizon).await?;
        }
        let mut moved = self.moves.moved.borrow_mut();
        if moved.placement_epoch == view.cluster.placement_epoch {
            moved.finished.insert(unit.id);
        }
        Ok(())
    }

    /// From the nearest old replica that will give it.
    async fn copy(&self, view: &View, unit: &Unit, me: MemberIndex) -> Result<(), Failure> {
        let mut sources = unit.replicas.clone();
        sources.retain(|&source| self.is_up(view.member(source).id));
        sources.sort_by_key(|&source| {
            view.cluster.datacenter_of(source) != view.cluster.datacenter_of(me)
        });
        let mut result = Ok(());
        for source in sources {
            result = self.copy_from(view, unit, source).await;
            if result.is_ok() || result.as_ref().is_err_and(|it| it.kind == FailureKind::Misrouted)
            {
                break;
            }
        }
        result
    }

    async fn copy_from(
        &self,
        view: &View,
        unit: &Unit,
        source: MemberIndex,
    ) -> Result<(), Failure> {
        let (left, shards) = (self.moves.moved.borrow().left_to_copy(unit), self.shards.count());
        let limit = view.cluster.throttle.map(|limit| limit.saturating_mul(shards.into()));
        let is_near = *view.cluster.datacenter_of(source) == self.state.get().placement.datacenter;
        let pages_per_second =
            if is_near { PAGES_PER_SECOND * u64::from(shards) } else { FAR_PAGES_PER_SECOND };
        let page_bytes = limit
            .map_or(u64::MAX, |limit| limit / pages_per_second)
            .clamp(PAGE_BYTES_MIN, PAGE_BYTES as u64);
        let time_for = |bytes: u64| {
            limit.map_or(Duration::ZERO, |limit| {
                Duration::from_secs_f64(bytes as f64 / limit as f64)
            })
        };
        for shard in 0..shards {
            let ranges = Tokens::from(Slice::of_shard(shard, shards)).within(&left);
            let mut spans = Vec::from_iter(ranges.iter().map(|&range| Span::from(range)));
            while !spans.is_empty() {
                // The page is paid for first, so that the streams take turns, and settled up after.
                let turn = self.moves.next_page_at.get().max(self.env.now());
                self.moves.next_page_at.set(turn + time_for(page_bytes));
                self.rest_in(view, turn).await;
                if !self.is_current(view) {
                    return Err(changed());
                }
                let some = spans[..spans.len().min(SPANS_MAX)].into();
                let stream =
                    Stream { tables: unit.tables.clone(), spans: some, bytes: page_bytes as u32 };
                let intake = Intake {
                    placement_epoch: view.cluster.placement_epoch,
                    source: view.member(source).id,
                    stream,
                };
                let page = self.shards.ask(shard, |reply| Duty::Stream(intake, reply)).await??;
                self.moves
                    .next_page_at
                    .update(|at| (at + time_for(page.bytes)).saturating_sub(time_for(page_bytes)));
                self.moves.streamed_bytes.update(|bytes| bytes + page.bytes);

                Span::skip_to(&mut spans, page.reached);
                let rest = spans
                    .first()
                    .map(|span| Tokens { first: span.tokens().first, last: Token(u64::MAX) });
                self.moves
                    .moved
                    .borrow_mut()
                    .note_copied(unit, &Tokens::difference(&ranges, rest.as_slice()));
            }
        }
        Ok(())
    }
}
