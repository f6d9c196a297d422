//! The client library's core, driven over simulated sockets.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

use ringkv_client::core::{self, Action, Config, LinkId, Now, Output, Request, TIMEOUT_DEFAULT};
use ringkv_client::{Error, GetOptions, WriteOptions};
use ringkv_env::{Class, Core, Net, Signal, Socket};
use ringkv_sim_world::{Machine, SimEnv, SimSocket};
use ringkv_wire::Timestamp;

use crate::Paths;
use crate::paths::Tap;

/// A socket with this much unsent counts as full.
const UNSENT_BYTES_MAX: usize = 64 << 10;

type Boxed<T> = Pin<Box<dyn Future<Output = T>>>;

/// Any number of calls may be out at once.
pub struct Client {
    machine: Machine,
    shared: Rc<Shared>,
}

struct Shared {
    env: SimEnv,
    core: RefCell<core::Core<Rc<Completion>>>,
    submitted: Signal,
}

#[derive(Default)]
struct Completion {
    result: Cell<Option<Result<Output, Error>>>,
    ready: Signal,
}

struct Driver {
    shared: Rc<Shared>,
    paths: Paths,
    links: Vec<(LinkId, Link)>,
    timer: Option<(Duration, Boxed<()>)>,
}

enum Link {
    Dialling(Boxed<io::Result<SimSocket>>),
    Open(SimSocket, Tap),
    Ended,
}

impl Client {
    pub fn new(machine: Machine, seeds: Vec<SocketAddr>, paths: Paths) -> Self {
        let env = machine.core();
        let core = RefCell::new(core::Core::new(Config::new(seeds, env.random())));
        let shared = Rc::new(Shared { env: env.clone(), core, submitted: Signal::default() });
        let mut driver = Driver { shared: shared.clone(), paths, links: Vec::new(), timer: None };
        env.spawn(Class::Foreground, poll_fn(move |cx| driver.poll(cx)));
        Self { machine, shared }
    }

    pub fn machine(&self) -> &Machine {
        &self.machine
    }

    pub async fn call_within(
        &self,
        timeout: Duration,
        request: Request<'_>,
    ) -> Result<Output, Error> {
        let completion = Rc::<Completion>::default();
        self.shared.core.borrow_mut().submit(
            self.shared.now(),
            request,
            timeout,
            completion.clone(),
        );
        self.shared.submitted.notify();
        completion.ready.wait_for(|| completion.result.take()).await
    }

    pub async fn call(&self, request: Request<'_>) -> Result<Output, Error> {
        self.call_within(TIMEOUT_DEFAULT, request).await
    }

    pub async fn put(&self, key: &str, value: &str) -> Result<(), Error> {
        self.put_with(key, value, WriteOptions::default()).await
    }

    pub async fn put_with(
        &self,
        key: &str,
        value: &str,
        options: WriteOptions<'_>,
    ) -> Result<(), Error> {
        let (key, value) = (key.as_bytes(), value.as_bytes());
        self.call(Request::Put { key, value, options }).await.map(drop)
    }

    pub async fn get(&self, key: &str) -> Result<Option<String>, Error> {
        self.get_with(key, GetOptions::default()).await
    }

    pub async fn get_with(
        &self,
        key: &str,
        options: GetOptions<'_>,
    ) -> Result<Option<String>, Error> {
        self.call(Request::Get { key: key.as_bytes(), options }).await.map(|output| match output {
            Output::Found(entry) => Some(String::from_utf8_lossy(&entry.value).into_owned()),
            Output::Absent => None,
            other => panic!("a get gave {other:?}"),
        })
    }
}

impl Shared {
    fn now(&self) -> Now {
        Now { monotonic: self.env.now(), wall: Timestamp(self.env.wall_micros()) }
    }
}

impl Driver {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let shared = self.shared.clone();
        let (core, now) = (&mut *shared.core.borrow_mut(), shared.now());
        shared.submitted.register(cx);
        let mut busy = true;
        while busy {
            for (id, link) in &mut self.links {
                if let Err(error) = link.exchange(cx, core, now, *id, &self.paths) {
                    core.closed(now, *id, error);
                    *link = Link::Ended;
                }
            }
            core.tick(now);
            busy = false;
            while let Some(action) = core.poll_action() {
                busy = true;
                self.act(action);
            }
        }
        while let Some((completion, result)) = core.poll_completion() {
            completion.result.set(Some(result));
            completion.ready.notify();
        }
        if self.timer.as_ref().map(|timer| timer.0) != core.next_timer() {
            self.timer =
                core.next_timer().map(|at| (at, Box::pin(shared.env.sleep_until(at)) as _));
        }
        if self.timer.take_if(|timer| timer.1.as_mut().poll(cx).is_ready()).is_some() {
            cx.waker().wake_by_ref();
        }
        Poll::Pending
    }

    fn act(&mut self, action: Action) {
        match action {
            Action::Connect(id, address) => {
                let env = self.shared.env.clone();
                let dial = async move { env.connect(address).await };
                self.links.push((id, Link::Dialling(Box::pin(dial))));
            }
            // Every pass writes to every link.
            Action::Send(_) => {}
            Action::Close(id) => self.links.retain(|link| link.0 != id),
        }
    }
}

impl Link {
    fn exchange<T>(
        &mut self,
        cx: &mut Context<'_>,
        core: &mut core::Core<T>,
        now: Now,
        id: LinkId,
        paths: &Paths,
    ) -> io::Result<()> {
        if let Self::Dialling(dial) = self
            && let Poll::Ready(socket) = dial.as_mut().poll(cx)
        {
            *self = Self::Open(socket?, Tap::default());
        }
        let Self::Open(socket, tap) = self else { return Ok(()) };
        let mut bytes = Vec::new();
        while let Poll::Ready(length) = socket.poll_receive(cx, &mut bytes) {
            if length? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            tap.received(&bytes, paths);
            core.receive(now, id, &bytes);
            bytes.clear();
        }
        while socket.poll_drained(cx, UNSENT_BYTES_MAX).is_ready() {
            let unsent = core.unsent(now, id);
            if unsent.is_empty() {
                break;
            }
            tap.sent(unsent, paths);
            socket.send(|queue| queue.extend_from_slice(unsent));
            let length = unsent.len();
            core.sent(id, length);
        }
        Ok(())
    }
}
