//! One open connection to one shard of a peer, and the calls that await answers on it.

use std::cell::{Cell, RefCell};
use std::convert::Infallible;
use std::time::Duration;

use futures_lite::future::or;
use ringkv_env::{Core, PlantedBug, Signal, Socket};
use ringkv_wire::Histogram;
use ringkv_wire::frame::FrameError;
use ringkv_wire::limits::FRAME_BYTES_MAX;
use ringkv_wire::message::Failure;
use ringkv_wire::peer::ReplicaRequest;
use slab::Slab;

use crate::error::overloaded;
use crate::shard::outcome::{Caller, Outcome};
use crate::transport::{Reader, TransportError, send_frame};

const CALLS_MAX: usize = 32_768;
/// A link with calls open that hears nothing for one to two of these is given up.
const SILENCE: Duration = Duration::from_secs(5);

pub(super) struct Link<S> {
    socket: S,
    /// A call's key is its frame id, which is not reused until it has been answered.
    calls: RefCell<Slab<Caller>>,
    answers: Cell<u64>,
    first_call: Signal,
    /// One call at a time is timed: its key, and when it was made.
    probe: Cell<Option<(usize, Duration)>>,
}

impl<S: Socket> Link<S> {
    pub(super) fn new(socket: S) -> Self {
        let (calls, answers, first_call, probe) = Default::default();
        Self { socket, calls, answers, first_call, probe }
    }

    pub(super) fn open_calls(&self) -> usize {
        self.calls.borrow().len()
    }

    /// The frame leaves with all the others of this turn.
    #[inline]
    pub(super) fn call(
        &self,
        core: &impl Core,
        request: ReplicaRequest,
        body: &[u8],
        caller: Caller,
        bytes_max: usize,
    ) {
        let mut calls = self.calls.borrow_mut();
        let is_full = calls.len() >= CALLS_MAX || self.socket.unsent_bytes() > bytes_max;
        if is_full && !core.has_bug(PlantedBug::UnboundedPeerQueue) {
            return caller.answer(overloaded("requests are waiting for a peer"));
        }
        let key = calls.insert(caller);
        if self.probe.get().is_none() {
            self.probe.set(Some((key, core.now())));
        }
        send_frame(&self.socket, key as u64, &request, body);
        if calls.len() == 1 {
            self.first_call.notify();
        }
    }

    /// Hands out answers until the link fails.
    pub(super) async fn run(
        &self,
        core: &impl Core,
        reader: Reader,
        times: &RefCell<Histogram>,
    ) -> TransportError {
        let Err(error) =
            or(self.read_answers(core, reader, times), self.watch_for_silence(core)).await;
        error
    }

    async fn read_answers(
        &self,
        core: &impl Core,
        mut reader: Reader,
        times: &RefCell<Histogram>,
    ) -> Result<Infallible, TransportError> {
        loop {
            while let Some(frame) = reader.next(FRAME_BYTES_MAX)? {
                let outcome =
                    Outcome::decode(frame.head, frame.body).or(Err(FrameError::Invalid))?;
                if let Some((_, start)) = self.probe.get().filter(|it| it.0 == frame.id as usize) {
                    times.borrow_mut().record(core.now() - start);
                    self.probe.take();
                }
                let caller = self.calls.borrow_mut().try_remove(frame.id as usize);
                caller.ok_or(FrameError::Invalid)?.answer(outcome);
                self.answers.set(self.answers.get() + 1);
            }
            reader.fill(&self.socket).await?;
        }
    }

    async fn watch_for_silence(&self, core: &impl Core) -> Result<Infallible, TransportError> {
        loop {
            self.first_call.wait_until(|| self.open_calls() > 0).await;
            let answers = self.answers.get();
            core.sleep(SILENCE).await;
            // If this node was the one that stood still, the answers are waiting to be read.
            core.sleep(SILENCE / 50).await;
            if self.answers.get() == answers {
                return Err(TransportError::TimedOut);
            }
        }
    }

    pub(super) fn close(&self, failure: &Failure) {
        self.socket.abort();
        self.calls.take().drain().for_each(|caller| caller.answer(failure.clone()));
    }
}
