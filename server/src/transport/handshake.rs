//! Both sides of the handshakes that `ringkv_wire::handshake` and `ringkv_wire::peer` describe.
//! Callers set the deadline.

use std::net::SocketAddr;

use ringkv_env::{Env, Socket};
use ringkv_wire::frame::Head;
use ringkv_wire::handshake::{Greeting, Hello, PREAMBLE, Purpose, Welcome, encode_opening};
use ringkv_wire::limits::HANDSHAKE_BYTES_MAX;
use ringkv_wire::peer::Proof;
use ringkv_wire::{ClusterId, Member, NodeId};

use super::secret::random_bytes;
use super::{Connection, Secret, TransportError, send_frame};

type Challenge = [u8; 16];

/// Who this node is.
#[derive(Clone, Debug)]
pub(crate) struct Identity {
    pub(crate) cluster: ClusterId,
    pub(crate) node: NodeId,
    pub(crate) secret: Secret,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Port {
    Client,
    Peer,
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

async fn open<E: Env>(
    env: &E,
    address: SocketAddr,
    hello: &Hello,
) -> Result<(Connection<E::Socket>, Welcome, Vec<u8>), TransportError> {
    let mut connection = Connection::new(env.connect(address).await?);
    connection.socket.send(|out| encode_opening(out, hello, &[]));
    let (greeting, body) = connection.receive_opening().await?;
    Ok((connection, welcomed(greeting)?, body))
}

/// Connects to a client port as a stranger.
pub(crate) async fn dial_client<E: Env>(
    env: &E,
    address: SocketAddr,
) -> Result<(Connection<E::Socket>, Welcome), TransportError> {
    let hello = Hello { cluster: None, node: None, purpose: Purpose::Client { shard: 0 } };
    let (connection, welcome, _) = open(env, address, &hello).await?;
    Ok((connection, welcome))
}

/// Connects to one of a member's shards, or with `None` to its control core.
pub(crate) async fn dial_peer<E: Env>(
    env: &E,
    identity: &Identity,
    member: &Member,
    shard: Option<u16>,
) -> Result<(Connection<E::Socket>, Welcome), TransportError> {
    let challenge: Challenge = random_bytes(env);
    let purpose = match shard {
        Some(shard) => Purpose::Replication { shard, challenge },
        None => Purpose::Control { challenge },
    };
    let hello = Hello { cluster: Some(identity.cluster), node: Some(member.id), purpose };
    let (mut connection, welcome, body) = open(env, member.peer_address, &hello).await?;

    let (theirs, proof) = body.split_at(body.len().min(size_of::<Challenge>()));
    let signed = |side| transcript(side, &welcome, [&challenge, theirs]);
    let intended = (welcome.cluster, welcome.node) == (identity.cluster, member.id);
    if !intended || !identity.secret.accepts(&signed(Side::Listener), proof) {
        return Err(TransportError::WrongSecret);
    }
    send_frame(&connection.socket, 0, &Proof(identity.secret.prove(&signed(Side::Dialler))), &[]);
    welcomed(connection.receive(HANDSHAKE_BYTES_MAX).await?)?;
    Ok((connection, welcome))
}

/// Greets an accepted connection, and says what it is for. After an error, whatever is queued on
/// the socket tells the other side why.
pub(crate) async fn admit<E: Env>(
    env: &E,
    connection: &mut Connection<E::Socket>,
    port: Port,
    secret: &Secret,
    welcome: Welcome,
) -> Result<Purpose, TransportError> {
    let hello = connection.receive_opening::<Hello>().await;
    let purpose = match hello.and_then(|(hello, _)| vet(hello, port, &welcome)) {
        Ok(purpose) => purpose,
        Err(error) => {
            let refusal = Greeting::Refused(error.to_string());
            connection.socket.send(|out| encode_opening(out, &refusal, &[]));
            return Err(error);
        }
    };

    let greeting = Greeting::Welcome(welcome.clone());
    match &purpose {
        Purpose::Client { .. } => connection.socket.send(|out| encode_opening(out, &greeting, &[])),
        Purpose::Replication { challenge: theirs, .. } | Purpose::Control { challenge: theirs } => {
            let challenge: Challenge = random_bytes(env);
            let signed = |side| transcript(side, &welcome, [theirs, &challenge]);
            let body = [&challenge[..], &secret.prove(&signed(Side::Listener))].concat();
            connection.socket.send(|out| encode_opening(out, &greeting, &body));

            let Proof(proof) = connection.receive(HANDSHAKE_BYTES_MAX).await?;
            if !secret.accepts(&signed(Side::Dialler), &proof) {
                let refusal = Greeting::Refused(TransportError::WrongSecret.to_string());
                send_frame(&connection.socket, 0, &refusal, &[]);
                return Err(TransportError::WrongSecret);
            }
            send_frame(&connection.socket, 0, &greeting, &[]);
        }
    }
    match connection.reader.is_empty() {
        true => Ok(purpose),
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
