//! Owning tasks, so that shutdown can stop them and wait for them.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Poll, Waker};

use futures_lite::future::or;
use futures_util::FutureExt;

use crate::{Class, Core, Signal};

/// A group of tasks on one core.
#[derive(Clone, Debug, Default)]
pub struct Tasks(Rc<State>);

#[derive(Debug, Default)]
struct State {
    running: Cell<usize>,
    finished: Signal,
    stopping: Cell<bool>,
    next_watcher: Cell<u64>,
    /// Not a `Signal`, which would keep a waker for every task that ever waited.
    watchers: RefCell<BTreeMap<u64, Waker>>,
}

struct Watcher<'a> {
    state: &'a State,
    id: u64,
}

impl Tasks {
    /// The task must end soon after [`Tasks::stop`].
    pub fn spawn(&self, core: &impl Core, class: Class, task: impl Future<Output = ()> + 'static) {
        let state = self.0.clone();
        state.running.set(state.running.get() + 1);
        // An async block would hold `task` twice, and copying tasks is a large part of a request.
        let counted = task.map(move |()| {
            state.running.set(state.running.get() - 1);
            if state.running.get() == 0 {
                state.finished.notify();
            }
        });
        core.spawn(class, counted);
    }

    /// [`Tasks::stop`] drops the task wherever it is.
    pub fn spawn_stoppable(
        &self,
        core: &impl Core,
        class: Class,
        task: impl Future<Output = ()> + 'static,
    ) {
        let (group, task) = (self.clone(), Box::pin(task));
        self.spawn(core, class, async move { group.unless_stopped(task).await.unwrap_or(()) });
    }

    /// Gives `None` and drops `future` if the group is stopped first.
    pub async fn unless_stopped<F: Future>(&self, future: F) -> Option<F::Output> {
        let id = self.0.next_watcher.replace(self.0.next_watcher.get() + 1);
        let watcher = Watcher { state: &self.0, id };
        let mut registered = false;
        let stopped = poll_fn(|cx| {
            if self.is_stopping() {
                return Poll::Ready(None);
            }
            // A task keeps its waker for life, so once is enough.
            if !std::mem::replace(&mut registered, true) {
                self.0.watchers.borrow_mut().insert(watcher.id, cx.waker().clone());
            }
            Poll::Pending
        });
        or(stopped, async { Some(future.await) }).await
    }

    pub fn stop(&self) {
        self.0.stopping.set(true);
        self.0.watchers.take().into_values().for_each(Waker::wake);
    }

    pub fn running(&self) -> usize {
        self.0.running.get()
    }

    pub fn is_stopping(&self) -> bool {
        self.0.stopping.get()
    }

    pub async fn join(&self) {
        self.0.finished.wait_until(|| self.0.running.get() == 0).await;
    }
}

impl Drop for Watcher<'_> {
    fn drop(&mut self) {
        self.state.watchers.borrow_mut().remove(&self.id);
    }
}
