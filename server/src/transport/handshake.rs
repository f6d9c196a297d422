//! Both sides of the handshakes that `ringkv_wire::handshake` and `ringkv_wire::peer` describe.
//! Callers set the deadline.

use std::net::SocketAddr;

use ringkv_env::{Env, Socket};
use ringkv_tls::Trust;
use ringkv_wire::frame::Head;
use ringkv_wire::handshake::{Greeting, Hello, PREAMBLE, Purpose, Welcome, encode_opening};
use ringkv_wire::limits::HANDSHAKE_BYTES_MAX;
use ringkv_wire::peer::{Proof, Verdict};
use ringkv_wire::{ClusterId, Credential, Member, NodeId};

use super::secret::random_bytes;
use super::{Bearer, Channel, Connection, Secret, TransportError, send_frame};
use crate::lineage::SharedLineage;

type Challenge = [u8; 16];

/// Who this node is.
#[derive(Clone, Debug)]
pub(crate) struct Identity {
    pub(crate) cluster: ClusterId,
    pub(crate) node: NodeId,
    pub(crate) secret: Secret,
    pub(crate) lineage: SharedLineage,
    /// Set on a secure node, which uses TLS and asks for tokens.
    trust: Option<Trust>,
}

impl Identity {
    pub(crate) fn new(cluster: ClusterId, node: NodeId, secret: &Secret, is_secure: bool) -> Self {
        let trust = is_secure.then(|| secret.authority().trust());
        Self { cluster, node, secret: secret.clone(), lineage: SharedLineage::default(), trust }
    }

    pub(crate) fn is_secure(&self) -> bool {
        self.trust.is_some()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Port {
    Client,
    Peer,
}

/// What a connection has shown that it may be used for.
pub(crate) enum Admitted {
    Client { shard: u16, bearer: Bearer },
    Replication { shard: u16 },
    Control,
}

/// Part of what is signed, so that one side's proof is no use as the other's.
#[derive(Clone, Copy)]
enum Side {
    Dialler = 1,
    Listener = 2,
}

fn transcript(side: Side, listener: &Welcome, challenges: [&[u8]; 2]) -> Vec<u8> {
    let ids = [listener.cluster.0, listener.node.0].map(u64::to_le_bytes);
    [&PREAMBLE[..], &[side as u8], &ids[0], &ids[1], challenges[0], challenges[1]].concat()
}

impl<S: Socket> Connection<S> {
    async fn receive_opening<H: Head>(&mut self) -> Result<(H, Vec<u8>), TransportError> {
        loop {
            if let Some(frame) = self.reader.opening()? {
                return Ok((frame.head, frame.body.to_vec()));
            }
            self.reader.fill(&self.socket).await?;
        }
    }
}

fn welcomed(greeting: Greeting) -> Result<Welcome, TransportError> {
    match greeting {
        Greeting::Welcome(welcome) => Ok(welcome),
        Greeting::Refused(why) => Err(TransportError::Refused(why.replace(char::is_control, " "))),
    }
}

/// The CA comes from the secret, so a certificate of another one means another secret.
fn explained(error: TransportError) -> TransportError {
    let TransportError::Io(io) = &error else { return error };
    match io.get_ref().and_then(|cause| cause.downcast_ref()) {
        Some(ringkv_tls::Error::Untrusted) => TransportError::WrongSecret,
        Some(cause) => TransportError::Refused(cause.to_string()),
        None => error,
    }
}

/// The opening of a node that will not serve the connection.
pub(crate) fn refuse(out: &mut Vec<u8>, reason: impl ToString) {
    encode_opening(out, &Greeting::Refused(reason.to_string()), &[]);
}

async fn open<E: Env>(
    env: &E,
    identity: &Identity,
    address: SocketAddr,
    hello: &Hello,
) -> Result<(Connection<Channel<E>>, Welcome, Vec<u8>), TransportError> {
    let socket = env.connect(address).await?;
    let tls = identity.trust.as_ref().map(|trust| trust.dial(address.ip()));
    let mut connection = Connection::new(Channel::new(env, socket, tls));
    connection.socket.send(|out| encode_opening(out, hello, &[]));
    let (greeting, body) = connection.receive_opening().await.map_err(explained)?;
    Ok((connection, welcomed(greeting)?, body))
}

/// Connects to a client port of whichever cluster is there, if it has the same secret.
pub(crate) async fn dial_client<E: Env>(
    env: &E,
    identity: &Identity,
    address: SocketAddr,
) -> Result<(Connection<Channel<E>>, Welcome), TransportError> {
    let token = identity.is_secure().then(|| identity.secret.admin_token());
    let hello = Hello { cluster: None, node: None, purpose: Purpose::Client { shard: 0, token } };
    let (connection, welcome, _) = open(env, identity, address, &hello).await?;
    Ok((connection, welcome))
}

/// Connects to one of a member's shards, or with `None` to its control core.
pub(crate) async fn dial_peer<E: Env>(
    env: &E,
    identity: &Identity,
    member: &Member,
    shard: Option<u16>,
) -> Result<(Connection<Channel<E>>, Welcome), TransportError> {
    let challenge: Challenge = random_bytes(env);
    let purpose = match shard {
        Some(shard) => Purpose::Replication { shard, challenge },
        None => Purpose::Control { challenge },
    };
    let hello = Hello { cluster: Some(identity.cluster), node: Some(member.id), purpose };
    let (mut connection, welcome, body) = open(env, identity, member.peer_address, &hello).await?;

    let (theirs, proof) = body.split_at(body.len().min(size_of::<Challenge>()));
    let signed = |side| transcript(side, &welcome, [&challenge, theirs]);
    let intended = (welcome.cluster, welcome.node) == (identity.cluster, member.id);
    if !intended || !identity.secret.accepts(&signed(Side::Listener), proof) {
        return Err(TransportError::WrongSecret);
    }
    let proof = Proof {
        signature: identity.secret.prove(&signed(Side::Dialler)),
        from: identity.node,
        your_mark: identity.lineage.get().mark_of(member.id),
    };
    send_frame(&connection.socket, 0, &proof, &[]);
    let Verdict(verdict) = connection.receive(HANDSHAKE_BYTES_MAX).await?;
    match identity.lineage.get().bears_out(verdict.map_err(TransportError::Refused)?) {
        true => Ok((connection, welcome)),
        false => Err(TransportError::OldCopy),
    }
}

/// Greets an accepted connection, and says what it is for. After an error, whatever is queued on
/// the socket tells the other side why.
pub(crate) async fn admit<E: Env>(
    env: &E,
    connection: &mut Connection<Channel<E>>,
    port: Port,
    identity: &Identity,
    welcome: Welcome,
    identify: impl FnOnce(Option<&Credential>) -> Result<Bearer, String>,
) -> Result<Admitted, TransportError> {
    let hello = connection.receive_opening::<Hello>().await;
    let vetted = hello.and_then(|(hello, _)| {
        let purpose = vet(hello, port, &welcome)?;
        let admitted = match purpose {
            Purpose::Client { shard, ref token } => Admitted::Client {
                shard,
                bearer: identify(token.as_ref()).map_err(TransportError::Refused)?,
            },
            Purpose::Replication { shard, .. } => Admitted::Replication { shard },
            Purpose::Control { .. } => Admitted::Control,
        };
        Ok((purpose, admitted))
    });
    let (purpose, admitted) = match vetted {
        Ok(vetted) => vetted,
        Err(error) => {
            connection.socket.send(|out| refuse(out, &error));
            return Err(error);
        }
    };

    let greeting = Greeting::Welcome(welcome.clone());
    match &purpose {
        Purpose::Client { .. } => connection.socket.send(|out| encode_opening(out, &greeting, &[])),
        Purpose::Replication { challenge: theirs, .. } | Purpose::Control { challenge: theirs } => {
            let challenge: Challenge = random_bytes(env);
            let signed = |side| transcript(side, &welcome, [theirs, &challenge]);
            let body = [&challenge[..], &identity.secret.prove(&signed(Side::Listener))].concat();
            connection.socket.send(|out| encode_opening(out, &greeting, &body));

            let proof: Proof = connection.receive(HANDSHAKE_BYTES_MAX).await?;
            let verdict = if !identity.secret.accepts(&signed(Side::Dialler), &proof.signature) {
                Err(TransportError::WrongSecret)
            } else if !identity.lineage.get().bears_out(proof.your_mark) {
                Err(TransportError::OldCopy)
            } else {
                Ok(identity.lineage.get().mark_of(proof.from))
            };
            let told = verdict.as_ref().copied().map_err(ToString::to_string);
            send_frame(&connection.socket, 0, &Verdict(told), &[]);
            verdict?;
        }
    }
    match connection.reader.is_empty() {
        true => Ok(admitted),
        false => Err(TransportError::Refused("requests came before the handshake ended".into())),
    }
}

fn vet(hello: Hello, port: Port, own: &Welcome) -> Result<Purpose, TransportError> {
    let objection = match (&hello.purpose, port) {
        (Purpose::Client { .. }, Port::Peer) => {
            "this is a peer port; use the node's client address, by default one port lower".into()
        }
        (Purpose::Replication { .. } | Purpose::Control { .. }, Port::Client) => {
            "this is a client port; peers use the peer address, by default one port higher".into()
        }
        _ if hello.cluster.is_some_and(|cluster| cluster != own.cluster) => {
            format!("the node at this address belongs to another cluster, {}", own.cluster)
        }
        _ if hello.node.is_some_and(|node| node != own.node) => {
            format!("this address now belongs to another node, {}", own.node)
        }
        _ => return Ok(hello.purpose),
    };
    Err(TransportError::Refused(objection))
}
