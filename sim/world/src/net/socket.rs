//! [`Net`], [`Listener`] and [`Socket`] on a [`Network`].

use std::cell::RefCell;
use std::collections::VecDeque;
use std::future::{pending, poll_fn};
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};

use ringkv_env::{Class, Core, Listener, Net, Signal, Socket};

use super::connection::Connection;
use super::{Flow, Host, Loss, Network};
use crate::SimEnv;

pub struct SimSocket {
    connection: Rc<Connection>,
    side: usize,
    env: SimEnv,
}

pub struct SimListener {
    port: u16,
    backlog: Rc<Backlog>,
}

pub(super) struct Backlog {
    env: SimEnv,
    sockets: RefCell<VecDeque<SimSocket>>,
    grown: Signal,
}

/// A claim on a socket that the network keeps, since a socket itself is not `Send`.
pub struct Detached {
    number: u64,
    /// The task that closes the socket if this is dropped without being attached.
    keeper: Arc<Mutex<Option<Waker>>>,
}

impl SimSocket {
    fn new(connection: Rc<Connection>, side: usize, env: &SimEnv) -> Self {
        connection.move_to_core(side, &env.unsent_bytes);
        Self { connection, side, env: env.clone() }
    }
}

impl SimEnv {
    fn network(&self) -> &Network {
        &self.machine.0.network
    }

    fn host(&self) -> Host {
        self.machine.0.host
    }

    /// One packet of the handshake.
    async fn cross(&self, from: Host, to: Host) {
        let network = self.network();
        self.executor().sleep_until(network.arrival(from, to)).await;
        if network.flow(from, to) == Flow::Cut {
            pending().await
        }
        network.0.mended.wait_until(|| network.flow(from, to) == Flow::Open).await;
        self.halt_if_dead().await;
    }
}

impl Net for SimEnv {
    type Socket = SimSocket;
    type Listener = SimListener;
    type Detached = Detached;

    fn listen(&self, address: SocketAddr) -> io::Result<SimListener> {
        let is_local = self.network().resolve(address.ip(), self.host()) == Some(self.host());
        if !is_local || self.process.is_dead() {
            return Err(ErrorKind::AddrNotAvailable.into());
        }
        let listeners = &mut self.network().0.state.borrow_mut().listeners;
        if listeners.contains_key(&(self.host(), address.port())) {
            return Err(ErrorKind::AddrInUse.into());
        }
        let (sockets, grown) = Default::default();
        let backlog = Rc::new(Backlog { env: self.clone(), sockets, grown });
        listeners.insert((self.host(), address.port()), backlog.clone());
        Ok(SimListener { port: address.port(), backlog })
    }

    async fn connect(&self, address: SocketAddr) -> io::Result<SimSocket> {
        let (network, from) = (self.network(), self.host());
        let Some(to) = network.resolve(address.ip(), from) else { return pending().await };
        self.cross(from, to).await;
        self.cross(to, from).await;
        let backlog = network.0.state.borrow().listeners.get(&(to, address.port())).cloned();
        let backlog = backlog.ok_or(ErrorKind::ConnectionRefused)?;
        let connection = Connection::new(network, [from, to]);
        backlog.sockets.borrow_mut().push_back(SimSocket::new(connection.clone(), 1, &backlog.env));
        backlog.grown.notify();
        Ok(SimSocket::new(connection, 0, self))
    }

    fn attach(&self, detached: Detached) -> SimSocket {
        let socket = self.network().0.state.borrow_mut().detached.remove(&detached.number);
        let mut socket = socket.expect("a socket is attached in the world that detached it");
        assert_eq!(socket.env.host(), self.host(), "a socket stays on its machine");
        socket.connection.move_to_core(socket.side, &self.unsent_bytes);
        socket.env = self.clone();
        socket
    }

    fn unsent_bytes_total(&self) -> usize {
        self.unsent_bytes.get()
    }
}

impl Listener for SimListener {
    type Socket = SimSocket;

    async fn accept(&self) -> io::Result<SimSocket> {
        Ok(self.backlog.grown.wait_for(|| self.backlog.sockets.borrow_mut().pop_front()).await)
    }
}

impl Drop for SimListener {
    fn drop(&mut self) {
        let env = &self.backlog.env;
        // The port of a dead process may have a new listener by now.
        let is_this = |backlog: &Rc<Backlog>| Rc::ptr_eq(backlog, &self.backlog);
        let listeners = &mut env.network().0.state.borrow_mut().listeners;
        if listeners.get(&(env.host(), self.port)).is_some_and(is_this) {
            listeners.remove(&(env.host(), self.port));
        }
    }
}

impl Socket for SimSocket {
    type Detached = Detached;

    fn poll_receive(&self, cx: &mut Context<'_>, into: &mut Vec<u8>) -> Poll<io::Result<usize>> {
        self.connection.poll_receive(self.side, cx, into)
    }

    fn send(&self, append: impl FnOnce(&mut Vec<u8>)) {
        self.connection.send(self.side, append);
    }

    fn unsent_bytes(&self) -> usize {
        self.connection.unsent_bytes(self.side)
    }

    fn poll_drained(&self, cx: &mut Context<'_>, bytes_max: usize) -> Poll<()> {
        self.connection.poll_drained(self.side, cx, bytes_max)
    }

    fn abort(&self) {
        self.connection.abort(self.side, Loss::Announced);
    }

    async fn detach(self) -> io::Result<Detached> {
        self.drained(0).await;
        let (env, network) = (self.env.clone(), self.env.network().clone());
        let number = {
            let mut state = network.0.state.borrow_mut();
            state.detachments += 1;
            let number = state.detachments;
            state.detached.insert(number, self);
            number
        };
        let keeper = Arc::new(Mutex::new(None));
        let claim = Arc::downgrade(&keeper);
        env.spawn(Class::Background, async move {
            poll_fn(|cx| {
                let Some(keeper) = claim.upgrade() else { return Poll::Ready(()) };
                *keeper.lock().unwrap() = Some(cx.waker().clone());
                Poll::Pending
            })
            .await;
            let unclaimed = network.0.state.borrow_mut().detached.remove(&number);
            drop(unclaimed);
        });
        Ok(Detached { number, keeper })
    }
}

impl Drop for SimSocket {
    fn drop(&mut self) {
        self.connection.close(self.side);
    }
}

impl Drop for Detached {
    fn drop(&mut self) {
        self.keeper.lock().unwrap().take().into_iter().for_each(Waker::wake);
    }
}
