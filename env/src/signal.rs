//! A condition variable for the tasks of one core.

use std::cell::RefCell;
use std::future::poll_fn;
use std::task::{Context, Poll, Waker};

/// How many of the newest waiters are searched for a repeat. It keeps a task that is polled again
/// and again from piling up, without making many distinct waiters quadratic.
const REPEAT_SEARCH_MAX: usize = 4;

#[derive(Debug, Default)]
pub struct Signal {
    waiters: RefCell<Vec<Waker>>,
}

impl Signal {
    /// Wakes every waiter, oldest first.
    pub fn notify(&self) {
        self.waiters.borrow_mut().drain(..).for_each(Waker::wake);
    }

    /// Has the current task woken by the next [`Signal::notify`].
    pub fn register(&self, cx: &Context<'_>) {
        let mut waiters = self.waiters.borrow_mut();
        let mut newest = waiters.iter().rev().take(REPEAT_SEARCH_MAX);
        if !newest.any(|waiter| waiter.will_wake(cx.waker())) {
            waiters.push(cx.waker().clone());
        }
    }

    /// Tries `attempt` now and after each notification, until it gives a value.
    pub async fn wait_for<T>(&self, mut attempt: impl FnMut() -> Option<T>) -> T {
        poll_fn(|cx| match attempt() {
            Some(value) => Poll::Ready(value),
            None => {
                self.register(cx);
                Poll::Pending
            }
        })
        .await
    }

    pub async fn wait_until(&self, mut condition: impl FnMut() -> bool) {
        self.wait_for(|| condition().then_some(())).await
    }
}
