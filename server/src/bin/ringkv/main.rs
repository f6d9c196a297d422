//! The `ringkv` program: nodes are started here, and the commands that talk to them are in
//! `ringkv-cli`.

#![allow(clippy::disallowed_methods, reason = "the program faces the real world")]

mod certificate;
mod data_dir;
mod dev;
mod serve;
mod settings;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// A replicated key-value store for latency-critical services
#[derive(Parser)]
#[command(name = "ringkv", version)]
struct Arguments {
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
}

fn main() -> ExitCode {
    let outcome = match Arguments::parse().command {
        Command::Serve(arguments) => serve::run(*arguments),
        Command::Dev(arguments) => dev::run(&arguments).map(|()| ExitCode::SUCCESS),
        Command::Client(command) => {
            return ringkv_cli::run(*command, || {
                ringkv_runtime::check_kernel().map_err(|error| error.to_string())
            });
        }
    };
    match outcome {
        Ok(code) => code,
        Err(error) => {
            eprintln!("ringkv: {error:#}");
            ExitCode::FAILURE
        }
    }
}
