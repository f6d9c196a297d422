//! Accepting connections, greeting them, and handing each to the core that it is for.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use ringkv_env::{Budget, Env, Listener, Permit, Socket};
use ringkv_wire::handshake::{Purpose, Welcome};
use ringkv_wire::limits::FRAME_BYTES_MAX;
use ringkv_wire::peer::{ControlReply, ControlRequest};

use super::Control;
use super::addresses::Addresses;
use crate::NodeError;
use crate::mail::Service;
use crate::transport::{Connection, Identity, Port, admit, send_frame};

/// For each port. Further connections wait in the kernel's backlog.
const HANDSHAKES_MAX: usize = 1024;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
/// A killed node's ports stay bound until the kernel has torn down its io_uring.
const BIND_PATIENCE: Duration = Duration::from_secs(2);
/// Accepting fails while descriptors are short, and must not spin meanwhile.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

pub(super) struct Listeners<E: Env> {
    client: E::Listener,
    peer: E::Listener,
    http: E::Listener,
}

impl<E: Env> Listeners<E> {
    pub(super) async fn bind(env: &E, addresses: &Addresses) -> Result<Self, NodeError> {
        let deadline = env.now() + BIND_PATIENCE;
        let bind = async |whom, flag, address: SocketAddr| loop {
            match env.listen(address) {
                Err(error) if error.kind() == ErrorKind::AddrInUse && env.now() < deadline => {
                    env.sleep(BIND_PATIENCE / 100).await;
                }
                bound => {
                    break bound.map_err(|source| NodeError::Listen {
                        whom,
                        flag,
                        address,
                        source,
                    });
                }
            }
        };
        Ok(Self {
            client: bind("clients", "--listen", addresses.client).await?,
            peer: bind("peers", "--peer-listen", addresses.peer).await?,
            http: bind("HTTP", "--http-listen", addresses.http).await?,
        })
    }

    pub(super) fn spawn(self, control: &Rc<Control<E>>) {
        control.spawn(control.clone().accept_framed(self.client, Port::Client));
        control.spawn(control.clone().accept_framed(self.peer, Port::Peer));
        control.spawn(control.clone().accept_http(self.http));
    }
}

impl<E: Env> Control<E> {
    async fn accept(&self, listener: &E::Listener) -> E::Socket {
        loop {
            match listener.accept().await {
                Ok(socket) => return socket,
                Err(error) => tracing::warn!("cannot accept a connection: {error}"),
            }
            self.env.sleep(ACCEPT_PAUSE).await;
        }
    }

    async fn accept_http(self: Rc<Self>, listener: E::Listener) {
        for shard in (0..self.shards.count()).cycle() {
            self.shards.hand_over(shard, Service::Http, self.accept(&listener).await).await;
            self.env.pace().await;
        }
    }

    async fn accept_framed(self: Rc<Self>, listener: E::Listener, port: Port) {
        let handshakes = Budget::new(HANDSHAKES_MAX);
        loop {
            let permit = handshakes.take(1).await;
            let socket = self.accept(&listener).await;
            self.spawn(self.clone().greet(Connection::new(socket), port, permit));
            self.env.pace().await;
        }
    }

    async fn greet(
        self: Rc<Self>,
        mut connection: Connection<E::Socket>,
        port: Port,
        permit: Permit,
    ) {
        let Identity { cluster, node, ref secret } = self.identity;
        let (epoch, shards) = (self.view().cluster.epoch, self.shards.count());
        let welcome = Welcome { cluster, node, epoch, shards };
        let deadline = self.env.now() + HANDSHAKE_TIMEOUT;

        let admitted = admit(&self.env, &mut connection, port, secret, welcome);
        let (shard, service) = match self.env.before(deadline, admitted).await {
            Some(Ok(Purpose::Client { shard })) => (shard, Service::Client),
            Some(Ok(Purpose::Replication { shard, .. })) => (shard, Service::Replication),
            Some(Ok(Purpose::Control { .. })) => {
                drop(permit);
                return self.serve_peer(connection).await;
            }
            Some(Err(error)) => {
                tracing::debug!("refusing a connection: {error}");
                self.env.before(deadline, connection.socket.drained(0)).await;
                return;
            }
            None => return,
        };
        self.env.before(deadline, self.shards.hand_over(shard, service, connection.socket)).await;
    }

    async fn serve_peer(self: Rc<Self>, mut connection: Connection<E::Socket>) {
        while let Ok(request) = connection.receive(FRAME_BYTES_MAX).await {
            connection.reader.release();
            let reply = match request {
                ControlRequest::Join { joiner, replaces } => {
                    self.sponsor(joiner, replaces).await.unwrap_or_else(ControlReply::Failed)
                }
                request => self.answer(request).await,
            };
            send_frame(&connection.socket, 0, &reply, &[]);
            connection.socket.drained(0).await;
        }
    }
}
