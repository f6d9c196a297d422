//! The real server as a process on a simulated machine.

use std::cell::{Cell, RefCell, RefMut};
use std::net::SocketAddr;
use std::rc::Rc;

use futures_lite::future::zip;
use futures_util::future::join_all;
use ringkv_engine::Options;
use ringkv_env::Signal;
use ringkv_server::{
    Config, Join, Keys, Listen, MEMORY_PER_SHARD_BYTES_MIN, NodeError, NodeHandle, Secret, Security,
};
use ringkv_sim_world::{Image, Machine, SimEnv};
use ringkv_wire::NodeId;

const DIR: &str = "/ringkv";
const PORT: u16 = 7400;

#[derive(Clone)]
pub struct Node(Rc<State>);

struct State {
    machine: Machine,
    config: RefCell<Config>,
    life: RefCell<Life>,
    starts: Cell<u64>,
    is_retired: Cell<bool>,
    changed: Signal,
    id: Cell<Option<NodeId>>,
    secret: RefCell<Option<Secret>>,
    unprovoked_error: RefCell<Option<String>>,
}

enum Life {
    Running { handle: NodeHandle, ready: bool },
    Exited(Result<(), String>),
    Killed,
}

impl Node {
    pub(crate) fn new(machine: Machine, shards: u16) -> Self {
        let (client, security) = (Some(machine.address(PORT)), Security::Off);
        let listen = Listen { client, security, ..Listen::default() };
        let defaults = Config::new(DIR.into(), 1, MEMORY_PER_SHARD_BYTES_MIN);
        let config = RefCell::new(Config { listen, shards, engine: Options::tiny(), ..defaults });
        let (starts, is_retired, changed, id, secret, unprovoked_error) = Default::default();
        let life = RefCell::new(Life::Killed);
        machine.drive().make_directories(DIR);
        Self(Rc::new(State {
            machine,
            config,
            life,
            starts,
            is_retired,
            changed,
            id,
            secret,
            unprovoked_error,
        }))
    }

    pub fn machine(&self) -> &Machine {
        &self.0.machine
    }

    pub fn address(&self) -> SocketAddr {
        self.0.config.borrow().listen.client.expect("it is always set")
    }

    /// From its next start on it listens ten ports higher.
    pub fn change_address(&self) {
        let address = self.machine().address(self.address().port() + 10);
        self.config().listen.client = Some(address);
    }

    /// Nothing will start it again.
    pub(crate) fn retire(&self) {
        self.0.is_retired.set(true);
    }

    /// How it ended, unless it is running or was killed.
    pub fn exit(&self) -> Option<Result<(), String>> {
        if let Life::Exited(result) = &*self.0.life.borrow() { Some(result.clone()) } else { None }
    }

    /// Its id when it last became ready.
    pub fn id(&self) -> NodeId {
        self.0.id.get().expect("the node has been ready")
    }

    /// One that no node has, if it has never been ready.
    pub(crate) fn last_id(&self) -> NodeId {
        self.0.id.get().unwrap_or_default()
    }

    /// The settings of its next start.
    pub fn config(&self) -> RefMut<'_, Config> {
        self.0.config.borrow_mut()
    }

    /// What another node needs to join this one's cluster.
    pub fn invitation(&self) -> Join {
        let secret = self.0.secret.borrow().clone().expect("the node has been ready");
        Join { address: self.address(), secret, replaces: None }
    }

    /// Does nothing if it is running.
    pub fn start(&self) {
        if self.0.is_retired.get() || matches!(*self.0.life.borrow(), Life::Running { .. }) {
            return;
        }
        let node = ringkv_server::Node::new(self.config().clone());
        self.0.starts.update(|starts| starts + 1);
        self.enter(Life::Running { handle: node.handle.clone(), ready: false });
        drop(self.machine().run(|env| self.clone().run_process(node, env)));
    }

    async fn run_process(self, node: ringkv_server::Node<SimEnv>, env: SimEnv) {
        let ringkv_server::Node { control, shards, handle } = node;
        let disk_failures = || self.machine().drive().counts().failures;
        let failures_before = disk_failures();
        let shards = shards.into_iter().map(|shard| self.machine().run(|env| shard.run(env)));
        let control = control.run(env, |Keys { secret, .. }| {
            self.0.secret.replace(Some(secret.clone()));
            Ok(())
        });
        let announce = async {
            if let Some(ready) = handle.ready().await {
                self.0.id.set(Some(ready.node));
                self.enter(Life::Running { handle, ready: true });
            }
        };
        let (result, _) = zip(control, zip(join_all(shards), announce)).await;
        let is_expected = matches!(
            result,
            Ok(()) | Err(NodeError::Removed | NodeError::JoinAborted | NodeError::Join(_))
        );
        let result = result.map_err(|error| error.to_string());
        if !is_expected && disk_failures() == failures_before {
            self.0.unprovoked_error.replace(result.clone().err());
        }
        self.enter(Life::Exited(result));
        self.machine().kill();
    }

    fn enter(&self, life: Life) {
        self.0.life.replace(life);
        self.0.changed.notify();
    }

    /// Starts it if need be, and waits until it serves or has given up.
    pub async fn serve(&self) -> Result<(), String> {
        self.start();
        let outcome = || match &*self.0.life.borrow() {
            Life::Running { ready, .. } => ready.then_some(Ok(())),
            Life::Exited(Err(error)) => Some(Err(error.clone())),
            Life::Exited(Ok(())) | Life::Killed => Some(Err("it was stopped".into())),
        };
        self.0.changed.wait_for(outcome).await
    }

    pub(crate) fn restart_if_it_failed(&self) {
        if matches!(*self.0.life.borrow(), Life::Exited(Err(_))) {
            self.start();
        }
    }

    /// The last error that it exited with although no disk call had failed, and that is not about
    /// its joining or leaving.
    pub(crate) fn unprovoked_error(&self) -> Option<String> {
        self.0.unprovoked_error.borrow().clone()
    }

    /// Like SIGTERM. Tells whether the node got to finish cleanly.
    pub async fn stop(&self) -> bool {
        match &*self.0.life.borrow() {
            Life::Running { handle, .. } => handle.stop(),
            _ => return false,
        }
        let starts = self.0.starts.get();
        let outcome = || match &*self.0.life.borrow() {
            Life::Running { .. } if self.0.starts.get() == starts => None,
            life => Some(matches!(life, Life::Exited(Ok(())))),
        };
        self.0.changed.wait_for(outcome).await
    }

    pub fn kill(&self) {
        self.machine().kill();
        self.enter(Life::Killed);
    }

    pub fn power_cut(&self) {
        self.machine().power_cut();
        self.enter(Life::Killed);
    }

    /// Kills it and leaves it an empty directory.
    pub fn wipe(&self) {
        self.kill();
        self.machine().drive().restore(&Image::default());
        self.machine().drive().make_directories(DIR);
    }
}
