//! Asking a task for work, waiting for it, and retrying it.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use crate::shard::Shard;
use crate::{Error, Host};

const RETRY_PAUSE_MIN: Duration = Duration::from_millis(20);
const RETRY_PAUSE_MAX: Duration = Duration::from_secs(1);

/// Requests are numbered. Work that starts after a request answers it and all before it.
#[derive(Default)]
pub(crate) struct Chore {
    asked: Cell<u64>,
    answered: Cell<u64>,
    failures: Cell<u64>,
    is_running: Cell<bool>,
    /// Set while the last attempt is one that failed.
    failure: RefCell<Option<Error>>,
}

impl Chore {
    /// The number of the latest request.
    pub(crate) fn ticket(&self) -> u64 {
        self.asked.get()
    }

    pub(crate) fn answered(&self) -> u64 {
        self.answered.get()
    }

    pub(crate) fn is_asked(&self) -> bool {
        self.ticket() > self.answered()
    }

    pub(crate) fn failure(&self) -> Option<Error> {
        self.failure.borrow().clone()
    }
}

#[derive(Default)]
pub(crate) struct Chores {
    pub manifest: Chore,
    pub spare: Chore,
    pub flush: Chore,
    pub compaction: Chore,
    pub collection: Chore,
    pub scrub: Chore,
}

impl Chores {
    fn named(&self) -> impl Iterator<Item = (&'static str, &Chore)> {
        [
            ("storing the manifest", &self.manifest),
            ("preparing the log", &self.spare),
            ("flushing", &self.flush),
            ("compaction", &self.compaction),
            ("garbage collection", &self.collection),
            ("scrubbing", &self.scrub),
        ]
        .into_iter()
    }

    pub(crate) fn running(&self) -> impl Iterator<Item = &'static str> {
        // A scrub is nearly always under way, and rests nearly all of that time.
        let counts = |chore: &Chore| chore.is_running.get() && !std::ptr::eq(chore, &self.scrub);
        self.named().filter(move |(_, chore)| counts(chore)).map(|(name, _)| name)
    }

    pub(crate) fn warnings(&self) -> impl Iterator<Item = String> {
        self.named().filter_map(|(name, chore)| {
            chore.failure().map(|error| format!("{name} failed and will be tried again: {error}"))
        })
    }
}

impl<E: Host> Shard<E> {
    pub(crate) fn ask(&self, chore: &Chore) -> u64 {
        chore.asked.set(chore.ticket() + 1);
        self.notify();
        chore.ticket()
    }

    /// Asks, and waits until the work is done or an attempt at it fails.
    pub(crate) async fn demand(&self, chore: &Chore) -> Result<(), Error> {
        let (ticket, failures) = (self.ask(chore), chore.failures.get());
        let failure = || chore.failure().filter(|_| chore.failures.get() > failures);
        let is_answered = || chore.answered() >= ticket;
        let waited = self.wait_until(|| is_answered() || failure().is_some()).await;
        if is_answered() { Ok(()) } else { waited.and(failure().map_or(Ok(()), Err)) }
    }

    /// Until the shard stops, does `work` whenever it is due or its last attempt failed. `is_due`
    /// is told whether there is an open request. `work` gets the latest ticket, and gives the one
    /// that it has answered.
    pub(super) async fn serve(
        &self,
        chore: &Chore,
        is_due: impl Fn(bool) -> bool,
        mut work: impl AsyncFnMut(u64) -> Result<u64, Error>,
    ) {
        let mut pause = RETRY_PAUSE_MIN;
        while self
            .wait_until(|| is_due(chore.is_asked()) || chore.failure().is_some())
            .await
            .is_ok()
        {
            chore.is_running.set(true);
            let worked = work(chore.ticket()).await;
            chore.is_running.set(false);
            match worked {
                Err(Error::Closed) => return,
                Ok(ticket) => {
                    chore.answered.set(ticket.max(chore.answered()));
                    chore.failure.take();
                    pause = RETRY_PAUSE_MIN;
                    self.notify();
                }
                Err(error) => {
                    if chore.failure.replace(Some(error.clone())).is_none() {
                        tracing::warn!("{error}");
                    }
                    chore.failures.set(chore.failures.get() + 1);
                    self.notify();
                    let ticket = chore.ticket();
                    let _ = self.rest(pause, || chore.ticket() > ticket).await;
                    pause = RETRY_PAUSE_MAX.min(2 * pause);
                }
            }
        }
    }
}
