//! The commands of `ringkv` that talk to a running cluster.

mod arguments;
mod data;
mod jobs;
mod output;
mod status;
mod table;

use std::process::ExitCode;

pub use self::arguments::Command;
use self::output::Failure;

/// Runs a command and reports its result. The exit status is 0 for done, 1 for not found, 2 for
/// invalid input, 3 for refused, 4 for unknown and 5 for superseded.
pub fn run(command: Command) -> ExitCode {
    let result = match command {
        Command::Put(arguments) => data::put(arguments),
        Command::Get(arguments) => data::get(arguments),
        Command::Delete(arguments) => data::delete(arguments),
        Command::Locate(arguments) => data::locate(arguments),
        Command::Table(command) => table::table(command),
        Command::Status(connection) => status::status(&connection),
        Command::Flush(connection) => jobs::flush(&connection),
        Command::Compact(connection) => jobs::compact(&connection),
        Command::Repair(connection) => jobs::repair(&connection),
    };
    result.map_or_else(Failure::report, |()| ExitCode::SUCCESS)
}
