//! `node`, `move` and `table alter`: orders that move slices, and waiting for their end.

use std::time::{Duration, Instant};

use bytesize::ByteSize;
use clap::{ArgGroup, Args, Subcommand};
use ringkv_client::blocking::Client;
use ringkv_client::{Cluster, Error, ErrorKind, Level, Move, NodeId, Order, Replication, Status};

use crate::arguments::Connection;
use crate::forecast;
use crate::output::{Outcome, note, report_change};
use crate::progress::with_progress;
use crate::status::{move_progress, throttle_text};

const LOOK_PAUSE_MIN: Duration = Duration::from_millis(20);
const LOOK_PAUSE_MAX: Duration = Duration::from_secs(1);
/// So many looks in a row may find no node before the command gives up watching.
const FAILED_LOOKS_MAX: u32 = 30;

#[derive(Debug, Subcommand)]
pub enum NodeCommand {
    /// Move a running node's rows to the others. It then exits, and may not return
    Drain {
        /// Its address or id
        node: String,
        #[command(flatten)]
        run: Run,
    },
    /// Ban a dead node, and make its rows up from the other replicas
    Remove {
        /// Its address or id
        node: String,
        /// Go ahead even if acknowledged writes may be lost, or no majority of the members is left
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        run: Run,
    },
}

#[derive(Debug, Subcommand)]
pub enum MoveCommand {
    /// Take back a join, a drain or a change of replicas that has not ended
    Abort {
        /// The node's address or id, or the table's name [default: the only move]
        subject: Option<String>,
        #[command(flatten)]
        connection: Connection,
    },
    /// Set how fast each node takes in rows during moves, from now on
    Throttle {
        /// Bytes a second for each of its shards, such as 50MiB, or off. A new cluster has 8MiB
        #[arg(value_parser = parse_rate)]
        rate: Rate,
        #[command(flatten)]
        connection: Connection,
    },
}

#[derive(Clone, Copy, Debug)]
pub struct Rate(Option<u64>);

#[derive(Debug, Args)]
#[command(group = ArgGroup::new("change").required(true).multiple(true))]
pub struct Alter {
    /// The table
    name: String,
    /// How many nodes hold each row: so many in each datacenter, or as in dc1=3,dc2=2
    #[arg(long, value_name = "N", group = "change")]
    replicas: Option<Replication>,
    /// The level of requests that name none
    #[arg(long, value_name = "LEVEL", group = "change")]
    consistency: Option<Level>,
    #[command(flatten)]
    run: Run,
}

#[derive(Debug, Args)]
pub struct Run {
    /// Say what would move, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Return once the move is agreed. It goes on without this command either way
    #[arg(long, conflicts_with = "dry_run")]
    detach: bool,
    #[command(flatten)]
    connection: Connection,
}

fn parse_rate(text: &str) -> Result<Rate, &'static str> {
    if text.eq_ignore_ascii_case("off") {
        return Ok(Rate(None));
    }
    let size = text.trim_end_matches("/s").parse::<ByteSize>();
    size.map(|size| Rate(Some(size.as_u64())))
        .or(Err("give a size for each second, such as 200MiB, or off"))
}

pub(crate) fn node(command: NodeCommand) -> Outcome {
    let (NodeCommand::Drain { node: name, run } | NodeCommand::Remove { node: name, run, .. }) =
        &command;
    carry_out(run, |cluster| {
        let node = cluster.full_member_named(name)?.id;
        Ok(match command {
            NodeCommand::Drain { .. } => (Order::Drain(node), format!("drained {name}")),
            NodeCommand::Remove { force, .. } => {
                (Order::Remove { node, force }, format!("removed {name}"))
            }
        })
    })
}

pub(crate) fn alter(Alter { name, replicas, consistency, run }: Alter) -> Outcome {
    carry_out(&run, |cluster| {
        let table = cluster.table_named(&name)?.id;
        Ok((Order::Alter { table, replicas, consistency }, format!("altered table {name}")))
    })
}

pub(crate) fn steer(command: MoveCommand) -> Outcome {
    let (MoveCommand::Abort { connection, .. } | MoveCommand::Throttle { connection, .. }) =
        &command;
    let client = connection.client()?;
    let (result, done) = match &command {
        MoveCommand::Throttle { rate: Rate(limit), .. } => (
            client.order(&Order::Throttle(*limit)),
            format!("the throttle is {}", throttle_text(*limit)),
        ),
        MoveCommand::Abort { subject, .. } => {
            let cluster = client.cluster()?;
            let step = move_about(&cluster, subject.as_deref()).map_err(Error::invalid)?;
            let aborted = client.order(&Order::Abort(step.clone())).and_then(|()| {
                match has_ended_well(&*client.cluster()?, step) {
                    true => Err(Error::new(ErrorKind::Refused, "it had just ended")),
                    false => Ok(()),
                }
            });
            (aborted, format!("aborted {}", cluster.describe(step)))
        }
    };
    report_change(connection.json, result, done)
}

fn move_about<'a>(cluster: &'a Cluster, subject: Option<&str>) -> Result<&'a Move, String> {
    let is_meant = |step: &&Move| {
        subject.is_none_or(|name| match cluster.member_named(name) {
            Ok(node) => [step.joiner(), step.leaver()].contains(&Some(node.id)),
            Err(_) => cluster.table_named(name).is_ok_and(|table| step.table() == Some(table.id)),
        })
    };
    match Vec::from_iter(cluster.moves().filter(is_meant))[..] {
        [step] => Ok(step),
        [] => Err("there is no such move; `ringkv status` lists those that have not ended".into()),
        _ => {
            Err("there are several moves; name the node or the table, as in `ringkv status`".into())
        }
    }
}

fn has_ended_well(cluster: &Cluster, step: &Move) -> bool {
    match step {
        &Move::Join { node, .. } => cluster.full_members().any(|member| member.id == node),
        &Move::Drain(node) | &Move::Remove(node) => cluster.is_removed(node),
        Move::Alter { table, replicas } => {
            cluster.table(*table).is_some_and(|it| it.spec.replicas == *replicas)
        }
    }
}

/// `make` gives the order, and what to say when it is done.
fn carry_out(run: &Run, make: impl FnOnce(&Cluster) -> Result<(Order, String), String>) -> Outcome {
    let (connection, client) = (&run.connection, run.connection.client()?);
    let status = client.status()?;
    let (order, done) = make(&status.cluster).map_err(Error::invalid)?;
    let mut after = status.cluster.clone();
    let obeyed = after.obey(&order).map_err(Error::invalid);
    let (table, leaver) = match order {
        Order::Alter { table, .. } => (Some(table), None),
        Order::Drain(node) | Order::Remove { node, .. } => (None, Some(node)),
        Order::Abort(_) | Order::Throttle(_) => (None, None),
    };
    if run.dry_run {
        return obeyed
            .map_err(Into::into)
            .and_then(|()| forecast::print(&status, &after, table, connection.json));
    }
    if let Err(error) = client.order(&order) {
        return report_change(connection.json, Err(error), done);
    }
    let is_forced = matches!(order, Order::Remove { force: true, .. });
    forecast::risks(&status, &after)
        .iter()
        .filter(|_| is_forced)
        .for_each(|risk| note(format_args!("warning: {risk}")));

    let is_meant = |step: &&Move| {
        step.table().map_or(step.leaver() == leaver && leaver.is_some(), |id| Some(id) == table)
    };
    let Some(step) = after.moves().find(is_meant) else {
        return report_change(connection.json, Ok(()), done);
    };
    let doing = after.describe(step);
    if run.detach {
        return report_change(
            connection.json,
            Ok(()),
            format!("{doing} is agreed; `ringkv status` shows its progress"),
        );
    } else if is_forced && others_are_down(&status, leaver) {
        return report_change(
            connection.json,
            Ok(()),
            format!(
                "{doing} is agreed, and may wait until the other nodes that are down are back or removed"
            ),
        );
    }
    let look = |client: &Client| client.status().ok().map(|status| move_progress(&status));
    let ended =
        with_progress(&client, &doing, |client| wait_for(client, step, connection.timeout), look);
    report_change(connection.json, ended, done)
}

fn others_are_down(status: &Status, leaver: Option<NodeId>) -> bool {
    let is_other = |node| Some(node) != leaver && !status.cluster.is_removed(node);
    status.nodes.iter().any(|node| node.report.is_none() && is_other(node.id))
}

#[allow(clippy::disallowed_methods, reason = "the command waits in the real world")]
fn wait_for(client: &Client, step: &Move, timeout: Option<Duration>) -> Result<(), Error> {
    let lost_sight = |cause: &str| {
        Error::new(
            ErrorKind::Unknown,
            format!("{cause}, and the move goes on; `ringkv status` shows it"),
        )
    };
    let (start, mut pause, mut failures) = (Instant::now(), LOOK_PAUSE_MIN, 0);
    loop {
        match client.cluster() {
            Ok(cluster) if cluster.moves().any(|other| other == step) => failures = 0,
            Ok(cluster) if has_ended_well(&cluster, step) => return Ok(()),
            Ok(_) => return Err(Error::new(ErrorKind::Refused, "the move was aborted")),
            Err(error) if failures == FAILED_LOOKS_MAX => {
                return Err(lost_sight(&error.to_string()));
            }
            Err(_) => failures += 1,
        }
        if timeout.is_some_and(|timeout| start.elapsed() > timeout) {
            return Err(lost_sight("the time ran out"));
        }
        std::thread::sleep(pause);
        pause = LOOK_PAUSE_MAX.min(pause * 5 / 4);
    }
}
