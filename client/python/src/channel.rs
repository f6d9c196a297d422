//! The asyncio driver: a core and its sockets, turned by an event loop on its own thread.
//!
//! The loop watches the one descriptor of a [`Poll`], and calls [`Channel::turn`] when that is
//! readable, when calls were submitted and when the timer is due. Nothing here waits.

use std::collections::VecDeque;
use std::os::fd::{AsRawFd, RawFd};
use std::time::Duration;

use mio::{Events, Poll};
use pyo3::exceptions::PyRuntimeError;
use pyo3::intern;
use pyo3::prelude::*;
use ringkv_client::core::{Core, Now, Output, TIMEOUT_MAX};
use ringkv_client::sockets::{READ_BUFFER_BYTES, Sockets};
use ringkv_client::system::{self, Clocks};
use ringkv_client::{Error, ErrorKind};
use slab::Slab;

use crate::errors::exception;
use crate::fork::ProcessLocal;
use crate::request::Request;
use crate::settings::Settings;

const EVENTS_MAX: usize = 256;
/// The backlog may be long, so it is searched for overdue calls no more often than this.
const SWEEP_PERIOD: Duration = Duration::from_millis(10);

/// A future, with its result or else its exception.
type Ended = (Py<PyAny>, Option<Py<PyAny>>, Option<PyErr>);

#[pyclass(module = "ringkv._native")]
pub(crate) struct Channel(ProcessLocal<Driver>);

struct Driver {
    settings: Py<Settings>,
    clocks: Clocks,
    /// Its tags are a key of `calls` and the index of a part.
    core: Core<(usize, usize)>,
    sockets: Sockets,
    poll: Poll,
    events: Events,
    buffer: Box<[u8]>,
    calls: Slab<Call>,
    /// Calls with parts that the core has not been given, oldest first.
    backlog: VecDeque<usize>,
    sweep_at: Option<Duration>,
    ended: Vec<Call>,
}

struct Call {
    request: Py<Request>,
    future: Py<PyAny>,
    deadline: Duration,
    /// One for each part that was submitted.
    results: Vec<Result<Output, Error>>,
    unanswered: usize,
    is_in_backlog: bool,
}

#[pymethods]
impl Channel {
    #[new]
    fn new(settings: Py<Settings>) -> PyResult<Self> {
        let Settings { addresses, options, .. } = settings.get();
        let config = system::config(addresses, options.clone()).map_err(exception)?;
        let poll = Poll::new().map_err(|error| {
            exception(Error::new(ErrorKind::Refused, format!("cannot poll sockets: {error}")))
        })?;
        Ok(Self(ProcessLocal::new(Driver {
            settings,
            clocks: Clocks::start(),
            core: Core::new(config),
            sockets: Sockets::default(),
            poll,
            events: Events::with_capacity(EVENTS_MAX),
            buffer: vec![0; READ_BUFFER_BYTES].into(),
            calls: Slab::new(),
            backlog: VecDeque::new(),
            sweep_at: None,
            ended: Vec::new(),
        })))
    }

    fn fileno(&mut self) -> PyResult<RawFd> {
        Ok(self.driver()?.poll.as_raw_fd())
    }

    fn is_idle(&mut self) -> PyResult<bool> {
        Ok(self.driver()?.calls.is_empty())
    }

    /// The request leaves with the next turn, unless its future is done by then.
    fn submit(&mut self, request: Py<Request>, future: Py<PyAny>) -> PyResult<()> {
        let driver = self.driver()?;
        let timeout = driver.settings.get().timeout_of(request.get()).min(TIMEOUT_MAX);
        let deadline = driver.clocks.now().monotonic + timeout;
        let results = Vec::with_capacity(request.get().part_count());
        let call = Call { request, future, deadline, results, unanswered: 0, is_in_backlog: true };
        driver.backlog.push_back(driver.calls.insert(call));
        driver.sweep_at = Some(driver.sweep_at.map_or(deadline, |at| at.min(deadline)));
        Ok(())
    }

    /// Gives the calls that have ended, and the seconds until the next turn is due.
    fn turn(this: &Bound<'_, Self>) -> PyResult<(Vec<Ended>, Option<f64>)> {
        let py = this.py();
        let (calls, wait) = this.borrow_mut().driver()?.turn(py);
        // This may run the garbage collector and so any code, which must find the channel free.
        let end = |call: Call| match call.request.get().conclude(py, call.results) {
            Ok(result) => (call.future, Some(result), None),
            Err(error) => (call.future, None, Some(error)),
        };
        Ok((calls.into_iter().map(end).collect(), wait.map(|wait| wait.as_secs_f64())))
    }
}

impl Channel {
    fn driver(&mut self) -> PyResult<&mut Driver> {
        let message = "this event loop was inherited through a fork; run a new one in the child";
        self.0.get().ok_or_else(|| PyRuntimeError::new_err(message))
    }
}

impl Driver {
    fn turn(&mut self, py: Python<'_>) -> (Vec<Call>, Option<Duration>) {
        // Reading comes first, so that nothing is written to a connection known to have ended.
        // Only a signal makes the poll fail, and then the descriptor stays readable.
        _ = self.poll.poll(&mut self.events, Some(Duration::ZERO));
        let now = self.clocks.now();
        for event in &self.events {
            self.sockets.ready(&mut self.core, now, event, &mut self.buffer);
        }
        self.core.tick(now);
        self.sweep_backlog(now);
        loop {
            self.admit(py, now);
            self.sockets.act(&mut self.core, now, self.poll.registry());
            while let Some(((key, part), result)) = self.core.poll_completion() {
                self.calls[key].results[part] = result;
                self.calls[key].unanswered -= 1;
                self.end_if_whole(key);
            }
            if self.backlog.is_empty() || !self.core.has_room() {
                break;
            }
        }
        self.sweep_at = self.sweep_at.filter(|_| !self.backlog.is_empty());
        let due = self.core.next_timer().into_iter().chain(self.sweep_at).min();
        (std::mem::take(&mut self.ended), due.map(|at| at.saturating_sub(now.monotonic)))
    }

    fn admit(&mut self, py: Python<'_>, now: Now) {
        while self.core.has_room()
            && let Some(&key) = self.backlog.front()
        {
            let call = &mut self.calls[key];
            let (request, timeout) =
                (call.request.get(), call.deadline.saturating_sub(now.monotonic));
            let done = call.future.call_method0(py, intern!(py, "done"));
            if timeout.is_zero() || done.is_ok_and(|done| done.is_truthy(py).unwrap_or(false)) {
                self.backlog.pop_front();
                self.refuse(key);
                continue;
            }
            while call.results.len() < request.part_count() {
                if !self.core.has_room() {
                    return;
                }
                let part = call.results.len();
                request.with_parts_from(part, 1, |parts| {
                    self.core.submit(now, parts[0], timeout, (key, part));
                });
                call.results.push(Ok(Output::Done));
                call.unanswered += 1;
            }
            call.is_in_backlog = false;
            self.backlog.pop_front();
            self.end_if_whole(key);
        }
    }

    fn sweep_backlog(&mut self, now: Now) {
        if self.sweep_at.is_none_or(|at| now.monotonic < at) {
            return;
        }
        for key in std::mem::take(&mut self.backlog) {
            match self.calls[key].deadline <= now.monotonic {
                true => self.refuse(key),
                false => self.backlog.push_back(key),
            }
        }
        let first = self.backlog.iter().map(|&key| self.calls[key].deadline).min();
        self.sweep_at = first.map(|at| at.max(now.monotonic + SWEEP_PERIOD));
    }

    /// Gives up the parts of a call that were still in the backlog.
    fn refuse(&mut self, key: usize) {
        let message = "the timeout passed before the request could leave; the event loop was \
                       busy, or too many calls were in flight";
        self.calls[key].results.push(Err(Error::new(ErrorKind::Refused, message)));
        self.calls[key].is_in_backlog = false;
        self.end_if_whole(key);
    }

    fn end_if_whole(&mut self, key: usize) {
        if self.calls[key].unanswered == 0 && !self.calls[key].is_in_backlog {
            self.ended.push(self.calls.remove(key));
        }
    }
}
