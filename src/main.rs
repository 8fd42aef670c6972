//! `edic`: the guard's server and command line.

mod access;
mod admission;
mod config;
mod connection;
mod failure;
mod grpc;
mod http;
mod litellm;
mod mcp;
mod model;
mod playground;
mod scan;
mod serve;
mod service;
mod telemetry;

use std::process::ExitCode;

use clap::Parser;

use config::Command;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// 0 and 1 are `scan`'s verdicts.
const ERROR: u8 = 2;

fn main() -> ExitCode {
    let result = match Command::parse() {
        Command::Serve(options) => serve::run(*options).map(|()| ExitCode::SUCCESS),
        Command::Mcp(options) => mcp::run(&options),
        Command::Scan(options) => scan::run(&options),
    };
    result.unwrap_or_else(|error| {
        eprintln!("edic: {error:#}");
        ExitCode::from(ERROR)
    })
}
