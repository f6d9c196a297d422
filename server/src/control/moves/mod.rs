//! Taking slices from one set of replicas to another, while requests need a quorum of both.
//!
//! 1. `steward` starts the next queued move, by an epoch.
//! 2. On each node that gains slices, `fill` copies them from one old replica and compares them with
//!    all that are up.
//! 3. `steward` ends the move, by another epoch, once every such node says that it is done.
//! 4. On each node that lost slices, `release` deletes them.

mod fill;
mod progress;
mod release;
mod steward;

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use ringkv_env::Env;

pub(super) use self::fill::require_sources;
pub(super) use self::steward::awaited_in;
use super::Control;
use super::state::Moved;

#[derive(Default)]
pub(super) struct Moves {
    /// Ahead of what is stored.
    moved: RefCell<Moved>,
    /// When this run of the node began on this placement, and how many slices were done then.
    began: Cell<(Duration, u64)>,
    waiting_for: RefCell<Option<String>>,
    streamed_bytes: Cell<u64>,
    /// When the throttle allows the next page.
    next_page_at: Cell<Duration>,
}

impl Moves {
    pub(super) fn new(moved: Moved) -> Self {
        Self { moved: moved.into(), ..Self::default() }
    }
}

impl<E: Env> Control<E> {
    pub(super) fn start_moves(self: &Rc<Self>) {
        self.spawn(self.clone().keep_steering());
        self.spawn(self.clone().keep_filling());
        self.spawn(self.clone().keep_storing_progress());
        self.spawn(self.clone().keep_releasing());
    }
}
