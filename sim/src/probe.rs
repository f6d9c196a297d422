//! A bare connection to one node, for tests that choose the coordinator or misbehave as a client.

use std::net::SocketAddr;

use ringkv_env::{Net, Socket};
use ringkv_sim_world::{SimEnv, SimSocket};
use ringkv_wire::frame::{self, Decoded};
use ringkv_wire::handshake::{self, Greeting, Hello, Purpose, Welcome};
use ringkv_wire::limits::FRAME_BYTES_MAX;
use ringkv_wire::message::{Answer, Operation, Reply, Request};
use ringkv_wire::{Cluster, Epoch};

const TIMEOUT_MS: u32 = 2000;

pub struct Probe {
    pub socket: SimSocket,
    inbox: Vec<u8>,
    epoch: Epoch,
    requests: u64,
}

impl Probe {
    /// Connects to shard 0 as a client that knows no cluster yet.
    pub async fn open(env: &SimEnv, address: SocketAddr) -> Result<Self, String> {
        let hello =
            Hello { cluster: None, node: None, purpose: Purpose::Client { shard: 0, token: None } };
        Ok(Self::greet(env, address, &hello).await?.0)
    }

    /// The error is the node's refusal, or what broke the connection.
    pub async fn greet(
        env: &SimEnv,
        address: SocketAddr,
        hello: &Hello,
    ) -> Result<(Self, Welcome), String> {
        let socket = env.connect(address).await.map_err(|error| error.to_string())?;
        socket.send(|out| handshake::encode_opening(out, hello, &[]));
        let mut probe = Self { socket, inbox: Vec::new(), epoch: Epoch(0), requests: 0 };
        loop {
            let decoded = handshake::decode_opening(&probe.inbox).map_err(|it| it.to_string())?;
            let Decoded::Complete { frame, bytes } = decoded else {
                probe.fill().await?;
                continue;
            };
            return match frame.head {
                Greeting::Refused(reason) => Err(reason),
                Greeting::Welcome(welcome) => {
                    probe.inbox.drain(..bytes);
                    probe.epoch = welcome.epoch;
                    Ok((probe, welcome))
                }
            };
        }
    }

    pub fn send(&mut self, operation: Operation, body: &[u8]) {
        self.requests += 1;
        let request = Request { epoch: self.epoch, timeout_ms: TIMEOUT_MS, operation };
        self.socket.send(|out| frame::encode(out, self.requests, &request, body));
    }

    pub async fn receive(&mut self) -> Result<Answer, String> {
        loop {
            let decoded = frame::decode::<Reply>(&self.inbox, FRAME_BYTES_MAX);
            if let Decoded::Complete { frame, bytes } = decoded.map_err(|it| it.to_string())? {
                let answer = frame.head.answer;
                self.inbox.drain(..bytes);
                return Ok(answer);
            }
            self.fill().await?;
        }
    }

    pub async fn call(&mut self, operation: Operation, body: &[u8]) -> Result<Answer, String> {
        self.send(operation, body);
        self.receive().await
    }

    pub async fn describe(&mut self) -> Result<Cluster, String> {
        match self.call(Operation::Describe, &[]).await? {
            Answer::Cluster(cluster) => Ok(*cluster),
            other => Err(format!("{other:?}")),
        }
    }

    async fn fill(&mut self) -> Result<(), String> {
        match self.socket.receive(&mut self.inbox).await.map_err(|error| error.to_string())? {
            0 => Err("the node closed the connection".into()),
            _ => Ok(()),
        }
    }
}
