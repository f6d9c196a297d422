//! Accepting connections, greeting them, and handing each to the core that it is for.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use ringkv_env::{Budget, Env, Listener, Permit, Socket};
use ringkv_tls::Acceptor;
use ringkv_wire::Credential;
use ringkv_wire::handshake::Welcome;
use ringkv_wire::limits::FRAME_BYTES_MAX;
use ringkv_wire::peer::{ControlReply, ControlRequest};

use super::Control;
use super::addresses::Addresses;
use crate::mail::Service;
use crate::transport::{Admitted, Channel, Connection, Port, admit, refuse, send_frame};
use crate::{NodeError, access};

/// For each port. Further connections wait in the kernel's backlog.
const HANDSHAKES_MAX: usize = 1024;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
/// A killed node's ports stay bound until the kernel has torn down its io_uring.
const BIND_PATIENCE: Duration = Duration::from_secs(2);
/// Accepting fails while descriptors are short, and must not spin meanwhile.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

const NEEDS_TLS: &str = "this node is secure and needs TLS; give a client --ca-file or RINGKV_CA_FILE, and another node --secure";
const NEEDS_HTTPS: &[u8] = b"HTTP/1.1 400 Bad Request\r\nContent-Type: application/json\r\nConnection: close\r\n\r\n{\"error\":\"invalid\",\"message\":\"this node is secure; use https, and trust its ca.pem\"}\n";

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
        for (listener, port) in [(self.client, Port::Client), (self.peer, Port::Peer)] {
            control.spawn(
                control.clone().accept_all(listener, move |this, socket, deadline, permit| {
                    this.greet(socket, port, deadline, permit)
                }),
            );
        }
        let mut turn = 0_u16;
        control.spawn(control.clone().accept_all(
            self.http,
            move |this, socket, deadline, permit| {
                turn = turn.wrapping_add(1);
                this.greet_http(socket, turn, deadline, permit)
            },
        ));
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

    /// Runs `greet` for each connection, with a deadline and a permit to hold until it is admitted.
    async fn accept_all<F: Future<Output = ()> + 'static>(
        self: Rc<Self>,
        listener: E::Listener,
        mut greet: impl FnMut(Rc<Self>, E::Socket, Duration, Permit) -> F,
    ) {
        let handshakes = Budget::new(HANDSHAKES_MAX);
        loop {
            let permit = handshakes.take(1).await;
            let socket = self.accept(&listener).await;
            self.spawn(greet(self.clone(), socket, self.env.now() + HANDSHAKE_TIMEOUT, permit));
            self.env.pace().await;
        }
    }

    /// Handshakes are done here, so that they never hold up a shard's requests.
    async fn secure(
        &self,
        socket: E::Socket,
        deadline: Duration,
        refusal: impl FnOnce(&mut Vec<u8>),
    ) -> Option<Channel<E>> {
        let tls = self.acceptor.as_ref().map(Acceptor::accept);
        let channel =
            self.env.before(deadline, Channel::accept(&self.env, socket, tls, refusal)).await?;
        channel.inspect_err(|error| tracing::debug!("refusing a connection: {error}")).ok()
    }

    async fn greet_http(
        self: Rc<Self>,
        socket: E::Socket,
        shard: u16,
        deadline: Duration,
        _permit: Permit,
    ) {
        if let Some(channel) =
            self.secure(socket, deadline, |out| out.extend_from_slice(NEEDS_HTTPS)).await
        {
            self.env.before(deadline, self.shards.hand_over(shard, Service::Http, channel)).await;
        }
    }

    async fn greet(
        self: Rc<Self>,
        socket: E::Socket,
        port: Port,
        deadline: Duration,
        permit: Permit,
    ) {
        let Some(channel) = self.secure(socket, deadline, |out| refuse(out, NEEDS_TLS)).await
        else {
            return;
        };
        let (mut connection, identity) = (Connection::new(channel), &self.identity);
        let (epoch, shards) = (self.view().cluster.epoch, self.shards.count());
        let welcome = Welcome { cluster: identity.cluster, node: identity.node, epoch, shards };
        let identify = |token: Option<&Credential>| {
            access::identify(identity, &self.view().cluster, token.map(Credential::reveal))
        };
        let admitted = admit(&self.env, &mut connection, port, identity, welcome, identify);
        let (shard, service) = match self.env.before(deadline, admitted).await {
            Some(Ok(Admitted::Client { shard, bearer })) => (shard, Service::Client(bearer)),
            Some(Ok(Admitted::Replication { shard })) => (shard, Service::Replication),
            Some(Ok(Admitted::Control)) => {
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

    async fn serve_peer(self: Rc<Self>, mut connection: Connection<Channel<E>>) {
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
