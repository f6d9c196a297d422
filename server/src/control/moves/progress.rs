//! How far this node has come with its part in the moves under way.

use std::rc::Rc;
use std::time::Duration;

use ringkv_env::Env;
use ringkv_wire::message::Failure;
use ringkv_wire::peer::Share;
use ringkv_wire::status::{MoveProgress, NodeReport};
use ringkv_wire::{Move, Tokens};

use crate::control::Control;
use crate::control::state::Moved;
use crate::units::Unit;
use crate::view::View;

/// How much work a crash may make the node repeat.
const STORE_EVERY: Duration = Duration::from_secs(1);

impl Moved {
    /// A removal that joins a move changes the units, but not what has been copied.
    fn follow(&mut self, view: &View) {
        if self.placement_epoch != view.cluster.placement_epoch {
            let goes_on = self.moving.iter().any(|step| view.cluster.moving.contains(step));
            let copied =
                if goes_on { std::mem::take(&mut self.copied) } else { Default::default() };
            let (placement_epoch, moving) =
                (view.cluster.placement_epoch, view.cluster.moving.clone());
            *self = Self { placement_epoch, moving, copied, finished: Default::default() };
        }
    }

    pub(super) fn left_to_copy(&self, unit: &Unit) -> Vec<Tokens> {
        Tokens::difference(&unit.tokens, self.copied.get(&unit.tables[0]).map_or(&[], |it| it))
    }

    pub(super) fn note_copied(&mut self, unit: &Unit, tokens: &[Tokens]) {
        let copied = self.copied.entry(unit.tables[0]).or_default();
        *copied = Tokens::ALL.within(&[copied, tokens].concat());
    }
}

impl<E: Env> Control<E> {
    fn units_to_move<'a>(&self, view: &'a View) -> impl Iterator<Item = &'a Unit> {
        let me = view.place_of(self.identity.node).filter(|_| !view.cluster.moving.is_empty());
        me.into_iter()
            .flat_map(|me| view.units().iter().filter(move |unit| unit.movers().contains(&me)))
    }

    pub(super) fn units_left<'a>(&self, view: &'a View) -> Vec<&'a Unit> {
        let mut moved = self.moves.moved.borrow_mut();
        moved.follow(view);
        self.units_to_move(view).filter(|unit| !moved.finished.contains(&unit.id)).collect()
    }

    /// A slice counts half once it is copied, and whole once it has been compared.
    pub(super) fn slices_done(&self, view: &View) -> u64 {
        let left = self.units_left(view).into_iter().map(|unit| {
            let uncopied: u64 =
                self.moves.moved.borrow().left_to_copy(unit).iter().map(|it| it.slices()).sum();
            (u64::from(unit.slices) + uncopied).div_ceil(2)
        });
        self.slices_to_move(view) - left.sum::<u64>()
    }

    fn slices_to_move(&self, view: &View) -> u64 {
        self.units_to_move(view).map(|unit| u64::from(unit.slices)).sum()
    }

    fn is_draining(&self, view: &View) -> bool {
        view.cluster.moving.contains(&Move::Drain(self.identity.node))
    }

    pub(in crate::control) async fn share(&self) -> Result<Share, Failure> {
        let view = self.view();
        let is_filled = self.units_left(&view).is_empty();
        let is_done = is_filled && !(self.is_draining(&view) && self.pulse().await?);
        Ok(Share {
            placement_epoch: view.cluster.placement_epoch,
            is_done,
            is_clean: view.releasing.is_none(),
        })
    }

    pub(in crate::control) fn report_moves(&self, report: &mut NodeReport) {
        let (view, (began_at, done_then)) = (self.view(), self.moves.began.get());
        let (slices, slices_done) = (self.slices_to_move(&view), self.slices_done(&view));
        let waiting_for = match slices_done < slices {
            true if view.releasing.is_some() => {
                Some("it is still deleting slices that it gave up earlier".into())
            }
            true => self.moves.waiting_for.borrow().clone(),
            false if self.is_draining(&view) && self.needs.borrow().holds_sloppy_hints => {
                Some("it holds sloppy writes for a node that has yet to take them".into())
            }
            false => None,
        };
        let spent = (self.env.now() - began_at).as_millis() as u64;
        let millis_left =
            (spent * (slices - slices_done)).checked_div(slices_done.saturating_sub(done_then));
        let seconds_left =
            millis_left.filter(|_| waiting_for.is_none()).map(|millis| millis.div_ceil(1000));
        report.moving = (slices > 0 || waiting_for.is_some()).then_some(MoveProgress {
            slices_done,
            slices,
            seconds_left,
            waiting_for,
        });
        (report.streamed_bytes, report.is_releasing) =
            (self.moves.streamed_bytes.get(), view.releasing.is_some());
    }

    pub(super) async fn keep_storing_progress(self: Rc<Self>) {
        loop {
            self.installed.wait_until(|| !self.view().cluster.moving.is_empty()).await;
            self.env.sleep(STORE_EVERY).await;
            if *self.moves.moved.borrow() != self.state.get().moved {
                _ = self
                    .state
                    .update(|state| state.moved = self.moves.moved.borrow().clone())
                    .await;
            }
        }
    }
}
