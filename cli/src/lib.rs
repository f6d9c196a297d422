//! The commands of `ringkv` that talk to a running cluster.

mod arguments;
mod command;
mod doctor;
mod forecast;
mod jobs;
mod moves;
mod output;
mod progress;
mod reads;
mod slow;
mod status;
mod table;
mod tokens;
mod top;
mod transfer;
mod writes;

use std::process::ExitCode;

pub use self::command::Command;
pub use self::forecast::preview_join;
use self::output::Failure;

/// Runs a command and reports its result. The exit status is 0 for done, 1 for not found, 2 for
/// invalid input, 3 for refused, 4 for unknown and 5 for superseded.
/// `check_kernel` says why a node could not use io_uring here.
pub fn run(command: Command, check_kernel: fn() -> Result<(), String>) -> ExitCode {
    let result = match command {
        Command::Put(arguments) => writes::put(arguments),
        Command::Get(arguments) => reads::get(arguments),
        Command::Delete(arguments) => writes::delete(arguments),
        Command::Mget(arguments) => reads::mget(arguments),
        Command::Batch(arguments) => writes::batch(arguments),
        Command::Scan(arguments) => reads::scan(arguments),
        Command::Lookup(arguments) => reads::lookup(arguments),
        Command::Incr(arguments) => writes::increment(arguments),
        Command::Set(command) => writes::set(command),
        Command::Import(arguments) => transfer::import(&arguments),
        Command::Export(arguments) => transfer::export(&arguments),
        Command::Locate(arguments) => reads::locate(arguments),
        Command::Table(command) => table::table(command),
        Command::Node(command) => moves::node(command),
        Command::Move(command) => moves::steer(command),
        Command::Token(command) => tokens::token(command),
        Command::Backup(arguments) => transfer::backup(&arguments),
        Command::Restore(arguments) => transfer::restore(&arguments),
        Command::Top(arguments) => top::top(&arguments),
        Command::Slow(arguments) => slow::slow(&arguments),
        Command::Doctor(arguments) => doctor::doctor(&arguments, check_kernel),
        Command::Status(connection) => status::status(&connection),
        Command::Flush(connection) => jobs::flush(&connection),
        Command::Compact(connection) => jobs::compact(&connection),
        Command::Repair { accept_loss: true, connection } => jobs::accept_loss(&connection),
        Command::Repair { connection, .. } => jobs::repair(&connection),
    };
    result.map_or_else(Failure::report, |()| ExitCode::SUCCESS)
}
