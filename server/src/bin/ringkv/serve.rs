//! `ringkv serve`: one node on real threads.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Result, anyhow};
use ringkv_runtime::{CoreThread, CpuClaim, Runtime};
use ringkv_server::{Node, NodeHandle, Ready};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use crate::data_dir;
use crate::settings::Settings;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    #[command(flatten)]
    settings: Settings,
    /// A TOML file whose keys are these flags' names. Flags win over it
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

pub(crate) fn run(Arguments { settings, config }: Arguments) -> Result<()> {
    let config = match config {
        Some(path) => settings.or_file(&path)?.into_config()?,
        None => settings.into_config()?,
    };
    tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_target(false)
        .log_internal_errors(false)
        .init();
    for resource in [Resource::Nofile, Resource::Memlock] {
        let maximum = getrlimit(resource).maximum;
        setrlimit(resource, Rlimit { current: maximum, maximum })?;
    }
    ringkv_runtime::check_kernel()?;
    let dir = config.dir.clone();
    let _lock = data_dir::claim(&dir)?;

    let Node::<Runtime> { control, shards, handle } = Node::new(config);
    stop_on_signal(handle.clone())?;
    let shards = shards.into_iter().enumerate().map(|(index, shard)| {
        CoreThread::start(&format!("shard-{index}"), CpuClaim::next(), |env| shard.run(env))
    });
    let shards = shards.collect::<Result<Vec<_>, _>>()?;
    let control = CoreThread::start("control", CpuClaim::next(), async move |env| {
        control.run(env, |secret| data_dir::publish_secret(&dir, secret)).await
    })?;

    if let Some(Ready { node, address, http_address }) =
        futures_lite::future::block_on(handle.ready())
    {
        // A node must not die because nobody reads its output.
        let _ =
            writeln!(std::io::stdout(), "ready node {node} at {address}, HTTP at {http_address}");
    }
    let outcome = control.join();
    // A shard that could not start explains why the control core gave up.
    shards.into_iter().try_for_each(CoreThread::join)?;
    // Its message is complete, so its chain of causes would only repeat it.
    outcome?.map_err(|error| anyhow!("{error}"))
}

fn stop_on_signal(node: NodeHandle) -> Result<()> {
    let mut signals = Signals::new([SIGTERM, SIGINT])?;
    std::thread::spawn(move || {
        signals.forever().next();
        tracing::info!("stopping");
        node.stop();
    });
    Ok(())
}
