//! The `ringkv` program: nodes are started here, and the commands that talk to them are in
//! `ringkv-cli`.

#![allow(clippy::disallowed_methods, reason = "the program faces the real world")]

mod allocator;
mod certificate;
mod data_dir;
mod dev;
mod manual;
mod serve;
mod settings;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// A replicated key-value store for latency-critical services
#[derive(Parser)]
#[command(name = "ringkv", version)]
struct Arguments {
    /// Check the command's arguments, and for serve its config file, but do not run it
    #[arg(long)]
    check: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a node
    Serve(Box<serve::Arguments>),
    /// Run a whole cluster on this machine
    Dev(dev::Arguments),
    #[command(flatten)]
    Client(Box<ringkv_cli::Command>),
    /// Print a shell's completion script
    Completions {
        /// The shell that will read it
        shell: clap_complete::Shell,
    },
    /// Write a man page for each command
    Man {
        /// Where to put them, such as ~/.local/share/man/man1
        dir: PathBuf,
    },
}

fn main() -> ExitCode {
    run(Arguments::parse()).unwrap_or_else(|error| {
        eprintln!("ringkv: {error:#}");
        ExitCode::FAILURE
    })
}

fn run(Arguments { check, command }: Arguments) -> Result<ExitCode> {
    match command {
        Command::Serve(arguments) if check => serve::check(*arguments)?,
        _ if check => {}
        Command::Serve(arguments) => return serve::run(*arguments),
        Command::Dev(arguments) => dev::run(&arguments)?,
        Command::Client(command) => {
            return Ok(ringkv_cli::run(*command, || {
                ringkv_runtime::check_kernel().map_err(|error| error.to_string())
            }));
        }
        Command::Completions { shell } => manual::print_completions(Arguments::command(), shell)?,
        Command::Man { dir } => manual::write_pages(Arguments::command(), &dir)?,
    }
    Ok(ExitCode::SUCCESS)
}
