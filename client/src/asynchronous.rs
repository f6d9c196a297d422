//! The async API. Callers submit to a shared core, and one task for each link writes whatever has
//! gathered there and reads the answers. One more task runs the timer.

use std::future::poll_fn;
use std::net::SocketAddr;
use std::pin::{Pin, pin};
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Context, Poll, Waker};
use std::time::Duration;
use std::{fmt, io, mem};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::runtime::Handle;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, oneshot};
use tokio::task::AbortHandle;

use crate::core::{
    Action, BYTES_MAX_DEFAULT, Config, Core, LinkId, OPERATIONS_MAX_DEFAULT, Output, Request,
    queue_full,
};
use crate::sockets::{CLOSED_BY_NODE, READ_BUFFER_BYTES};
use crate::system::{self, Clocks};
use crate::{ConnectOptions, Error, ErrorKind};

/// What the smallest operation counts for, so that one limit bounds both bytes and number.
const WEIGHT_MIN: usize = BYTES_MAX_DEFAULT / OPERATIONS_MAX_DEFAULT;

/// An async client on tokio. Clones are cheap and share their connections, and concurrent calls
/// travel in batches. When too many are in flight, a call waits its turn within its timeout.
///
/// Dropping a call's future harms no other call. The operation itself may still take effect.
///
/// ```
/// # #[tokio::main]
/// # async fn main() -> Result<(), ringkv_client::Error> {
/// # let Ok(address) = std::env::var("RINGKV_TEST_ADDR") else { return Ok(()) };
/// let client = ringkv_client::Client::connect(&address).await?;
/// client.put("cart/7", "tea").await?;
/// let (cart, profile) = tokio::try_join!(client.get("cart/7"), client.get("profile/7"))?;
/// assert!(cart.is_some() && profile.is_none());
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct Client {
    owner: Arc<Owner>,
    timeout: Option<Duration>,
}

/// Stops the tasks when the last clone of a client goes.
struct Owner {
    shared: Arc<Shared>,
    timer_task: AbortHandle,
}

struct Shared {
    runtime: Handle,
    clocks: Clocks,
    /// Admits callers in their order. The core's own limits are lifted in its favour.
    room: Arc<Semaphore>,
    timer_moved: Notify,
    /// `None` once the tasks have stopped.
    state: Mutex<Option<State>>,
}

struct State {
    core: Core<(oneshot::Sender<Result<Output, Error>>, OwnedSemaphorePermit)>,
    /// By link index.
    links: Vec<Option<LinkTask>>,
    buffer: Box<[u8]>,
    /// When the timer task will wake by itself.
    sleeping_until: Duration,
}

struct LinkTask {
    id: LinkId,
    task: AbortHandle,
    waker: Waker,
    /// It was woken to send and has not yet let other callers add to the batch.
    gathering: bool,
}

impl Client {
    /// As [`new`](Self::new), but with `options` in place of the environment.
    /// It works while the current runtime runs.
    pub async fn with_options(addresses: &str, options: ConnectOptions) -> Result<Self, Error> {
        let addresses = addresses.to_owned();
        let config = tokio::task::spawn_blocking(move || system::config(&addresses, options));
        let config = config.await.map_err(|_| stopped(ErrorKind::Refused))??;
        let state = State {
            core: Core::new(Config { operations_max: usize::MAX, bytes_max: usize::MAX, ..config }),
            links: Vec::new(),
            buffer: vec![0; READ_BUFFER_BYTES].into(),
            sleeping_until: Duration::MAX,
        };
        let shared = Arc::new(Shared {
            runtime: Handle::current(),
            clocks: Clocks::start(),
            room: Arc::new(Semaphore::new(BYTES_MAX_DEFAULT)),
            timer_moved: Notify::new(),
            state: Mutex::new(Some(state)),
        });
        let timer_task = tokio::spawn(Timer(shared.clone()).run()).abort_handle();
        Ok(Self { owner: Arc::new(Owner { shared, timer_task }), timeout: None })
    }

    crate::operations::operations!(async await);

    async fn call(&self, request: Request<'_>, mut timeout: Duration) -> Result<Output, Error> {
        let shared = &self.owner.shared;
        let weight = request.bytes().clamp(WEIGHT_MIN, BYTES_MAX_DEFAULT) as u32;
        let permit = match shared.room.clone().try_acquire_many_owned(weight) {
            Ok(permit) => permit,
            Err(_) => {
                let before = shared.clocks.now().monotonic;
                let turn = shared.room.clone().acquire_many_owned(weight);
                let turn = tokio::time::timeout(timeout, turn).await;
                timeout = timeout.saturating_sub(shared.clocks.now().monotonic - before);
                let permit = turn.ok().and_then(Result::ok);
                permit.filter(|_| !timeout.is_zero()).ok_or_else(queue_full)?
            }
        };
        let (sender, receiver) = oneshot::channel();
        {
            let mut state = shared.lock();
            let state = state.as_mut().ok_or_else(|| stopped(ErrorKind::Refused))?;
            state.core.submit(shared.clocks.now(), request, timeout, (sender, permit));
            shared.act(state);
        }
        receiver.await.unwrap_or_else(|_| {
            let reads = matches!(
                request,
                Request::Get { .. }
                    | Request::Page { .. }
                    | Request::Locate { .. }
                    | Request::Describe
                    | Request::Status
            );
            Err(stopped(if reads { ErrorKind::Refused } else { ErrorKind::Unknown }))
        })
    }

    async fn call_all(
        &self,
        requests: &[Request<'_>],
        timeout: Duration,
    ) -> Vec<Result<Output, Error>> {
        let calls: Vec<_> = requests.iter().map(|&request| self.call(request, timeout)).collect();
        futures_util::future::join_all(calls).await
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").field("timeout", &self.timeout).finish_non_exhaustive()
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.timer_task.abort();
    }
}

fn stopped(kind: ErrorKind) -> Error {
    Error::new(
        kind,
        "the tokio runtime that this client was made on has stopped; make a new client",
    )
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, Option<State>> {
        self.state.lock().expect("another task panicked inside the client")
    }

    /// Follows every call into the core.
    fn act(self: &Arc<Self>, state: &mut State) {
        while let Some(action) = state.core.poll_action() {
            match action {
                Action::Connect(id, address) => {
                    let task =
                        self.runtime.spawn(self.clone().run_link(id, address)).abort_handle();
                    if state.links.len() <= id.index() {
                        state.links.resize_with(id.index() + 1, || None);
                    }
                    let waker = Waker::noop().clone();
                    state.links[id.index()] = Some(LinkTask { id, task, waker, gathering: false });
                }
                Action::Send(id) => {
                    let link = state.links[id.index()].as_mut().expect("it is not closed yet");
                    link.gathering = true;
                    link.waker.wake_by_ref();
                }
                Action::Close(id) => state.links[id.index()] = None,
            }
        }
        while let Some(((sender, _permit), result)) = state.core.poll_completion() {
            // The caller may have lost interest.
            _ = sender.send(result);
        }
        if let Some(at) = state.core.next_timer().filter(|&at| at < state.sleeping_until) {
            state.sleeping_until = at;
            self.timer_moved.notify_one();
        }
    }

    async fn run_link(self: Arc<Self>, id: LinkId, address: SocketAddr) {
        let serve = async {
            let mut stream = TcpStream::connect(address).await?;
            stream.set_nodelay(true)?;
            poll_fn(|context| {
                let Some(state) = &mut *self.lock() else { return Poll::Ready(Ok(())) };
                let polled = state.poll_link(context, &self.clocks, id, &mut stream);
                self.act(state);
                polled
            })
            .await
        };
        if let Err(error) = serve.await
            && let Some(state) = &mut *self.lock()
        {
            state.core.closed(self.clocks.now(), id, error);
            self.act(state);
        }
    }
}

impl State {
    /// Ready only when the link has ended.
    fn poll_link(
        &mut self,
        context: &mut Context<'_>,
        clocks: &Clocks,
        id: LinkId,
        stream: &mut TcpStream,
    ) -> Poll<io::Result<()>> {
        let Some(link) = self.links[id.index()].as_mut().filter(|link| link.id == id) else {
            return Poll::Ready(Ok(()));
        };
        link.waker.clone_from(context.waker());
        if mem::take(&mut link.gathering) {
            // tokio runs a woken task next, which would make every batch a single request. Waking
            // itself puts it behind the callers that are ready to run.
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        let now = clocks.now();
        // Reading comes first, so that nothing is written to a connection known to have ended.
        let mut buffer = ReadBuf::new(&mut self.buffer);
        while Pin::new(&mut *stream).poll_read(context, &mut buffer)?.is_ready() {
            if buffer.filled().is_empty() {
                return Poll::Ready(Err(io::Error::other(CLOSED_BY_NODE)));
            }
            self.core.receive(now, id, buffer.filled());
            buffer.clear();
        }
        while let unsent @ [_, ..] = self.core.unsent(now, id)
            && let Poll::Ready(length) = Pin::new(&mut *stream).poll_write(context, unsent)?
        {
            self.core.sent(id, length);
        }
        Poll::Pending
    }
}

impl Drop for LinkTask {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// The timer task. Its end, by the client's or the runtime's, ends every link and call.
struct Timer(Arc<Shared>);

impl Timer {
    async fn run(self) {
        let shared = &self.0;
        while let Some(until) = self.tick() {
            let moved = pin!(shared.timer_moved.notified());
            match shared.clocks.start.checked_add(until) {
                Some(at) => _ = tokio::time::timeout_at(at.into(), moved).await,
                None => moved.await,
            }
            // Links read what has arrived first, so that a stall here is not taken for silence.
            tokio::task::yield_now().await;
        }
    }

    fn tick(&self) -> Option<Duration> {
        let mut state = self.0.lock();
        let state = state.as_mut()?;
        state.core.tick(self.0.clocks.now());
        state.sleeping_until = state.core.next_timer().unwrap_or(Duration::MAX);
        self.0.act(state);
        Some(state.sleeping_until)
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        let state = self.0.state.lock().map(|mut state| state.take());
        drop(state.ok());
    }
}
