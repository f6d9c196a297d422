//! A ringkv node, generic over [`ringkv_env::Env`] so that the simulator runs the same code.
//!
//! [`Node::new`] gives one part for each core. Run each on its own `Env`, and use the
//! [`NodeHandle`] from anywhere:
//!
//! ```text
//! let Node { control, shards, handle } = Node::new(config);
//! each shard, on its core:   shard.run(env).await
//! on the control core:       control.run(env, |keys| Ok(())).await?
//! handle.ready().await;  ...  handle.stop();
//! ```
//!
//! `control` owns start-up, the listeners and the epochs; `shard` serves requests; `transport` is
//! framing and handshakes for both. Control and shards meet only in `mail`.

mod access;
mod clocks;
mod config;
mod control;
mod error;
mod floors;
pub mod gossip;
mod index;
mod lineage;
mod mail;
mod shard;
mod transport;
mod units;
mod view;

use async_channel::{Receiver, Sender, bounded};
use ringkv_env::Net;

pub use crate::config::{Config, DailyWindow, Join, Listen, MEMORY_PER_SHARD_BYTES_MIN, Security};
pub use crate::control::{ControlCore, Keys, Ready, STATE_FILE};
pub use crate::error::NodeError;
pub use crate::shard::ShardCore;
pub use crate::transport::Secret;

/// How many messages may wait for one core before their senders do.
const MAILBOX_MESSAGES_MAX: usize = 1024;

/// A node that has not started yet. Every part can be sent to another thread.
pub struct Node<E: Net> {
    pub control: ControlCore<E>,
    pub shards: Vec<ShardCore<E>>,
    pub handle: NodeHandle,
}

/// Dropping every handle stops the node.
#[derive(Clone)]
pub struct NodeHandle {
    ready: Receiver<Ready>,
    stop: Sender<()>,
}

impl<E: Net> Node<E> {
    pub fn new(config: Config) -> Self {
        let (to_control, inbox) = bounded(MAILBOX_MESSAGES_MAX);
        let (to_shards, shards) = (0..config.shards)
            .map(|index| {
                let (to_shard, inbox) = bounded(MAILBOX_MESSAGES_MAX);
                let (config, control) = (config.clone(), to_control.clone());
                (to_shard, ShardCore { index, config, inbox, control })
            })
            .unzip();
        let ((announce, ready), (stop, stopped)) = (bounded(1), bounded(1));
        let control = ControlCore { config, inbox, shards: to_shards, announce, stopped };
        Self { control, shards, handle: NodeHandle { ready, stop } }
    }
}

impl NodeHandle {
    /// Resolves, for one caller, when the node serves. `None` if it ended first.
    pub async fn ready(&self) -> Option<Ready> {
        self.ready.recv().await.ok()
    }

    /// Starts a clean stop, which is over when every part's `run` has returned.
    pub fn stop(&self) {
        self.stop.close();
    }
}
