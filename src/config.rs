//! The command line. Every flag can also be set by its `EDIC_*` variable.

use std::path::PathBuf;

use clap::builder::{BoolishValueParser, NonEmptyStringValueParser};
use clap::{Args, Parser, value_parser};
use edic_guard::ModelOptions;

/// A guard against indirect prompt injection
#[derive(Parser)]
#[command(version)]
pub enum Command {
    /// Serve HTTP and gRPC on one port
    Serve(Serve),
    /// Check files for injected instructions. Exits 0 if all are clean, 1 if one is injected, 2 on an error
    Scan(Scan),
}

#[derive(Args)]
pub struct Serve {
    /// The address to listen on
    #[arg(long, env = "EDIC_LISTEN", default_value = "127.0.0.1:8080")]
    pub listen: String,
    /// Require this key, sent as a bearer token, on everything but the probes
    #[arg(long, env = "EDIC_API_KEY", hide_env_values = true, value_parser = NonEmptyStringValueParser::new())]
    pub api_key: Option<String>,
    /// How many requests may be running or queued. The next gets 429
    #[arg(long, env = "EDIC_MAX_CONCURRENT_REQUESTS", default_value_t = 128, value_parser = value_parser!(u32).range(1..))]
    pub max_concurrent_requests: u32,
    /// How many windows of text to remember the scores of. 0 turns caching off
    #[arg(long, env = "EDIC_CACHE_SIZE", default_value_t = 16_384)]
    pub cache_size: usize,
    #[command(flatten)]
    pub model: ModelOptions,
}

#[derive(Args)]
pub struct Scan {
    /// The files, in UTF-8 or in UTF-16 with a byte order mark. `-` is standard input
    #[arg(required = true, value_name = "FILE")]
    pub files: Vec<PathBuf>,
    /// What the user asked
    #[arg(long, env = "EDIC_QUERY", hide_env_values = true)]
    pub query: Option<String>,
    /// In place of a preset: the probability of harm at which a segment is rejected
    #[arg(long, env = "EDIC_THRESHOLD")]
    pub threshold: Option<f32>,
    /// Print the classify reply, with a document for each file
    #[arg(long, env = "EDIC_JSON", value_parser = BoolishValueParser::new())]
    pub json: bool,
    #[command(flatten)]
    pub model: ModelOptions,
}
