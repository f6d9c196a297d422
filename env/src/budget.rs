//! Admission by count or by bytes, for the tasks of one core.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Poll, Waker};

/// A fair semaphore. An amount above the whole limit is admitted when nothing else is, so that it
/// cannot wait for ever.
#[derive(Clone, Debug)]
pub struct Budget(Rc<State>);

#[derive(Debug)]
struct State {
    limit: usize,
    used: Cell<usize>,
    next_ticket: Cell<u64>,
    waiting: RefCell<BTreeMap<u64, Waker>>,
}

/// Gives its amount back when dropped.
#[derive(Debug)]
pub struct Permit {
    state: Rc<State>,
    amount: usize,
}

/// A place in the queue, given up when dropped.
struct Place<'a> {
    state: &'a State,
    ticket: u64,
}

impl Budget {
    pub fn new(limit: usize) -> Self {
        let (used, next_ticket, waiting) = Default::default();
        Self(Rc::new(State { limit, used, next_ticket, waiting }))
    }

    pub fn used(&self) -> usize {
        self.0.used.get()
    }

    /// Fails if the amount does not fit now, or if others are waiting.
    pub fn try_take(&self, amount: usize) -> Option<Permit> {
        if self.0.waiting.borrow().is_empty() { self.take_if_it_fits(amount) } else { None }
    }

    /// Waits in line until the amount fits.
    pub async fn take(&self, amount: usize) -> Permit {
        if let Some(permit) = self.try_take(amount) {
            return permit;
        }
        let ticket = self.0.next_ticket.replace(self.0.next_ticket.get() + 1);
        let place = Place { state: &self.0, ticket };
        poll_fn(|cx| {
            let mut waiting = self.0.waiting.borrow_mut();
            let first = waiting.first_key_value().is_none_or(|(&first, _)| first >= place.ticket);
            if first && let Some(permit) = self.take_if_it_fits(amount) {
                return Poll::Ready(permit);
            }
            waiting.insert(place.ticket, cx.waker().clone());
            Poll::Pending
        })
        .await
    }

    fn take_if_it_fits(&self, amount: usize) -> Option<Permit> {
        let used = self.used();
        (used == 0 || used.saturating_add(amount) <= self.0.limit).then(|| {
            self.0.used.set(used + amount);
            Permit { state: self.0.clone(), amount }
        })
    }
}

impl State {
    fn wake_first(&self) {
        if let Some((_, waker)) = self.waiting.borrow().first_key_value() {
            waker.wake_by_ref();
        }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.state.used.set(self.state.used.get() - self.amount);
        self.state.wake_first();
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.state.waiting.borrow_mut().remove(&self.ticket);
        self.state.wake_first();
    }
}

#[cfg(test)]
mod tests {
    use futures_lite::future::{block_on, poll_once};

    use super::*;

    #[test]
    fn a_small_request_does_not_overtake_a_large_one() {
        let budget = Budget::new(10);
        let held = budget.try_take(6).unwrap();
        let mut large = Box::pin(budget.take(8));
        assert!(block_on(poll_once(&mut large)).is_none());
        assert!(budget.try_take(1).is_none());
        drop(held);
        let _large = block_on(large);
        assert_eq!(budget.used(), 8);
        assert!(budget.try_take(2).is_some());
    }

    #[test]
    fn a_waiter_that_gives_up_frees_its_place() {
        let budget = Budget::new(10);
        let _held = budget.try_take(6).unwrap();
        assert!(block_on(poll_once(budget.take(8))).is_none());
        assert!(budget.try_take(4).is_some());
    }

    #[test]
    fn more_than_the_limit_is_admitted_alone() {
        let budget = Budget::new(10);
        let _huge = budget.try_take(50).unwrap();
        assert!(budget.try_take(1).is_none());
    }
}
