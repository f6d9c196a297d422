//! `ringkv serve`: one node on real threads.

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow};
use ringkv_runtime::{CoreThread, CpuClaim, Runtime};
use ringkv_server::{Config, Keys, Node, NodeError, NodeHandle, Ready};
use ringkv_wire::{Member, NodeId};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use crate::certificate::CertificateFiles;
use crate::settings::Settings;
use crate::{allocator, data_dir};

#[derive(clap::Args)]
pub(crate) struct Arguments {
    #[command(flatten)]
    settings: Settings,
    /// A TOML file whose keys are these flags' names. Flags win over it
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// With --join: say about how much would move, and start nothing
    #[arg(long)]
    dry_run: bool,
}

impl Arguments {
    fn into_settings(self) -> Result<Settings> {
        match self.config {
            Some(path) => self.settings.or_file(&path),
            None => Ok(self.settings),
        }
    }
}

/// Takes no lock and opens no port, so it can vet new settings beside the running node.
pub(crate) fn check(arguments: Arguments) -> Result<()> {
    let settings = arguments.into_settings()?;
    settings.certificate()?;
    settings.into_config().map(drop)
}

pub(crate) fn run(arguments: Arguments) -> Result<ExitCode> {
    let dry_run = arguments.dry_run;
    let settings = arguments.into_settings()?;
    let (certificate, logs_json) = (settings.certificate()?, settings.logs_json());
    let memory_bytes = settings.memory().as_u64() as usize;
    let config = settings.into_config()?;
    if dry_run {
        return preview_join(&config);
    }
    allocator::keep_within(memory_bytes, &config);
    let logs = tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_target(false)
        .log_internal_errors(false);
    if logs_json {
        logs.json().flatten_event(true).init()
    } else {
        logs.init()
    }
    serve(config, certificate).map(|()| ExitCode::SUCCESS)
}

/// The real node draws its own id, so its share will differ by a few percent.
fn preview_join(config: &Config) -> Result<ExitCode> {
    let join = config.join.as_ref().context("--dry-run goes with --join and a new directory")?;
    let (address, peer_address, is_secure) = config.listen.advertised()?;
    let token_and_ca = is_secure.then(|| (join.secret.admin_token(), join.secret.ca_pem()));
    Ok(ringkv_cli::preview_join(join.address, token_and_ca, |cluster, contact| {
        let (placement, replaces) = config.place_in(cluster, contact)?;
        cluster
            .admit(&Member { placement, ..Member::new(NodeId(0), address, peer_address) }, replaces)
    }))
}

fn serve(config: Config, certificate: Option<CertificateFiles>) -> Result<()> {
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
        let publish = |Keys { secret, acceptor, address }: Keys<'_>| {
            if let Some((files, acceptor)) = certificate.zip(acceptor) {
                files.keep_presenting(acceptor.clone(), address).map_err(NodeError::Settings)?;
            }
            data_dir::publish(&dir, secret)
        };
        control.run(env, publish).await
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
