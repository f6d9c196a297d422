//! The writes of one connection that wait for nothing but this shard's log. All those in one batch
//! share a task, which costs more than the rest of a small write.

use std::cell::RefCell;
use std::rc::{Rc, Weak};

use ringkv_engine::Commit;
use ringkv_env::Env;
use smallvec::SmallVec;

use super::connection::Responder;
use crate::mail::EngineResult;

type Batch<T> = (Commit, RefCell<SmallVec<T, 1>>);

pub(super) struct Commits<E: Env, T> {
    newest: RefCell<Weak<Batch<T>>>,
    answer: fn(&Responder<E>, T, &EngineResult),
}

impl<E: Env, T: 'static> Commits<E, T> {
    pub(super) fn new(answer: fn(&Responder<E>, T, &EngineResult)) -> Self {
        Self { newest: RefCell::default(), answer }
    }

    /// A batch that still takes writes has not been resolved, so its task has yet to answer them.
    #[inline]
    pub(super) fn add(&self, responder: &Rc<Responder<E>>, commit: Commit, write: T) {
        let mut newest = self.newest.borrow_mut();
        if let Some(batch) = newest.upgrade().filter(|batch| batch.0.is_with(&commit)) {
            return batch.1.borrow_mut().push(write);
        }
        let batch: Rc<Batch<T>> = Rc::new((commit, RefCell::new(SmallVec::inline([write]))));
        *newest = Rc::downgrade(&batch);
        let (this, answer) = (responder.clone(), self.answer);
        responder.spawn(async move {
            let result = batch.0.clone().await;
            batch.1.take().into_iter().for_each(|write| answer(&this, write, &result));
        });
    }
}
