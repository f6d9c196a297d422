//! The `ringkv` binary as users run it: real processes, sockets and files.

#![allow(clippy::disallowed_methods, reason = "these tests face the real world")]

mod backup;
mod cli;
mod client;
mod cluster;
mod data;
mod frames;
mod harness;
mod http;
mod memory;
mod moves;
mod operations;
mod security;
mod startup;
mod transfer;
