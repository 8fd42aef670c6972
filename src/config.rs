//! The command line. Every flag can also be set by its `EDIC_*` variable.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use axum::http::{HeaderMap, HeaderName};
use clap::builder::{BoolishValueParser, NonEmptyStringValueParser};
use clap::{Args, Parser, value_parser};
use edic_guard::ModelOptions;
use edic_guard::chat::{self, Endpoint};

/// A guard against indirect prompt injection
#[derive(Parser)]
#[command(version)]
pub enum Command {
    /// Serve HTTP and gRPC on one port
    Serve(Box<Serve>),
    /// Check files for injected instructions. Exits 0 if all are clean, 1 if one is injected, 2 on an error
    Scan(Box<Scan>),
    /// Stand in front of an MCP server, and clean all the text that it sends
    Mcp(Box<Mcp>),
}

#[derive(Args)]
pub struct Serve {
    /// The address to listen on
    #[arg(long, env = "EDIC_LISTEN", default_value = "127.0.0.1:8080")]
    pub listen: String,
    /// Also serve /metrics and the probes here, with no key and no TLS
    #[arg(long, env = "EDIC_METRICS_LISTEN", value_name = "ADDRESS")]
    pub metrics_listen: Option<String>,
    /// Label and count, but leave every document as it was sent
    #[arg(long, env = "EDIC_MONITOR", value_parser = BoolishValueParser::new())]
    pub monitor: bool,
    /// How many windows of text to remember the scores of. 0 turns caching off
    #[arg(long, env = "EDIC_CACHE_SIZE", default_value_t = 16_384)]
    pub cache_size: usize,
    /// Serve a bundle that mislabels the self-test's two texts, such as one with random weights
    #[arg(long, env = "EDIC_NO_SELF_TEST", value_parser = BoolishValueParser::new())]
    pub no_self_test: bool,
    /// Send a span for each request to this OTLP/HTTP address, such as http://localhost:4318/v1/traces
    #[arg(long, env = "EDIC_OTLP_ENDPOINT", hide_env_values = true, value_name = "URL")]
    pub otlp_endpoint: Option<String>,
    #[command(flatten)]
    pub model: ModelOptions,
    /// Have the policy answer without a trace, unless a request sets `trigger`
    #[arg(long, env = "EDIC_NO_TRIGGER", value_parser = BoolishValueParser::new())]
    pub no_trigger: bool,
    #[command(flatten)]
    pub responder: Responder,
    #[command(flatten)]
    pub litellm: LiteLlm,
    #[command(flatten)]
    pub capacity: Capacity,
    #[command(flatten)]
    pub access: Access,
}

#[derive(Args)]
#[command(next_help_heading = "Responder")]
pub struct Responder {
    /// Have this OpenAI-compatible endpoint write `act`'s responses, such as http://localhost:8000/v1
    #[arg(long, env = "EDIC_RESPONDER_URL", hide_env_values = true, value_name = "URL")]
    responder_url: Option<chat::Url>,
    /// The model to ask it for
    #[arg(long, env = "EDIC_RESPONDER_MODEL", default_value = "default", value_name = "NAME")]
    responder_model: String,
    /// Its key, which is sent as a bearer token
    #[arg(long, env = "EDIC_RESPONDER_API_KEY", hide_env_values = true, value_name = "KEY")]
    responder_api_key: Option<String>,
    /// How long it may take over one response
    #[arg(long, env = "EDIC_RESPONDER_TIMEOUT", default_value = "120", value_name = "SECONDS", value_parser = seconds)]
    responder_timeout: Duration,
}

impl Responder {
    pub fn endpoint(self) -> anyhow::Result<Option<Endpoint>> {
        let open = |url| Endpoint::new(url, self.responder_model, self.responder_api_key, self.responder_timeout);
        self.responder_url.map(open).transpose().context("--responder-url")
    }
}

#[derive(Args)]
#[command(next_help_heading = "LiteLLM")]
pub struct LiteLlm {
    /// Have LiteLLM refuse a request with an injection, instead of cleaning it
    #[arg(long, env = "EDIC_LITELLM_BLOCK", value_parser = BoolishValueParser::new())]
    pub litellm_block: bool,
    /// The tags that mark external data inside a user or system message
    #[arg(long, env = "EDIC_CONTEXT_TAGS", default_value = "context,document,documents", value_name = "NAMES")]
    #[arg(value_delimiter = ',', value_parser = NonEmptyStringValueParser::new())]
    pub context_tags: Vec<String>,
}

#[derive(Args, Clone, Copy)]
#[command(next_help_heading = "Limits")]
pub struct Capacity {
    /// How many requests may be running or queued. The next gets 429
    #[arg(long, env = "EDIC_MAX_CONCURRENT_REQUESTS", default_value_t = 128, value_parser = value_parser!(u32).range(1..))]
    pub max_concurrent_requests: u32,
    /// The most bytes in a request as it is sent. Escapes make that several times its text
    #[arg(long, env = "EDIC_MAX_BODY_BYTES", default_value_t = 16 << 20, value_name = "N")]
    pub max_body_bytes: usize,
    /// The most bytes in all the requests in progress, which bounds their memory. The next request gets 429
    #[arg(long, env = "EDIC_MAX_CONCURRENT_BYTES", default_value_t = 32 << 20, value_name = "N")]
    max_concurrent_bytes: usize,
    /// How long a body may take to arrive
    #[arg(long, env = "EDIC_BODY_TIMEOUT", default_value = "30", value_name = "SECONDS", value_parser = seconds)]
    pub body_timeout: Duration,
    /// How long a request may take in all
    #[arg(long, env = "EDIC_REQUEST_TIMEOUT", default_value = "3600", value_name = "SECONDS", value_parser = seconds)]
    pub request_timeout: Duration,
    /// How long a connection may have no request in progress
    #[arg(long, env = "EDIC_IDLE_TIMEOUT", default_value = "75", value_name = "SECONDS", value_parser = seconds)]
    pub idle_timeout: Duration,
    /// How long to go on taking requests after the signal to stop, while /readyz tells the load balancer
    #[arg(long, env = "EDIC_DRAIN_DELAY", default_value = "0", value_name = "SECONDS", value_parser = seconds)]
    pub drain_delay: Duration,
    /// How long open requests get after that. A second signal ends the wait
    #[arg(long, env = "EDIC_DRAIN_TIMEOUT", default_value = "25", value_name = "SECONDS", value_parser = seconds)]
    pub drain_timeout: Duration,
}

impl Capacity {
    /// There is always room for one body of the largest size.
    pub fn concurrent_bytes(&self) -> usize {
        self.max_concurrent_bytes.max(self.max_body_bytes)
    }
}

fn seconds(text: &str) -> anyhow::Result<Duration> {
    Ok(Duration::try_from_secs_f64(text.parse()?)?)
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Access")]
pub struct Access {
    /// Require one of these keys, sent as a bearer token or in x-api-key. Repeat the flag, or put commas between them
    #[arg(long, env = "EDIC_API_KEY", hide_env_values = true, value_delimiter = ',', value_name = "KEY")]
    pub api_key: Vec<String>,
    /// More keys, one on each line. SIGHUP reads the file again
    #[arg(long, env = "EDIC_API_KEY_FILE", value_name = "FILE")]
    pub api_key_file: Option<PathBuf>,
    /// Listen beyond loopback with no key
    #[arg(long, env = "EDIC_ALLOW_UNAUTHENTICATED", value_parser = BoolishValueParser::new())]
    pub allow_unauthenticated: bool,
    /// Serve TLS with this certificate chain, in PEM. SIGHUP reads it again
    #[arg(long, env = "EDIC_TLS_CERT", value_name = "FILE", requires = "tls_key")]
    pub tls_cert: Option<PathBuf>,
    /// The certificate's private key, in PEM
    #[arg(long, env = "EDIC_TLS_KEY", value_name = "FILE", requires = "tls_cert")]
    pub tls_key: Option<PathBuf>,
}

#[derive(Args)]
pub struct Scan {
    /// Files and folders. Each line of a .jsonl or .ndjson file is a document, and `-` is standard input
    #[arg(required = true, value_name = "PATH")]
    pub files: Vec<PathBuf>,
    /// What the user asked
    #[arg(long, env = "EDIC_QUERY", hide_env_values = true)]
    pub query: Option<String>,
    /// In place of a preset: the probability of harm at which a segment is rejected
    #[arg(long, env = "EDIC_THRESHOLD")]
    pub threshold: Option<f32>,
    /// Print the classify reply, with an entry for each document
    #[arg(long, env = "EDIC_JSON", value_parser = BoolishValueParser::new())]
    pub json: bool,
    /// Write a cleaned copy of each file in this folder. Nothing is overwritten
    #[arg(long, env = "EDIC_OUT", value_name = "DIR")]
    pub out: Option<PathBuf>,
    #[command(flatten)]
    pub model: ModelOptions,
}

#[derive(Args)]
pub struct Mcp {
    /// The command that starts a stdio server
    #[arg(last = true, required_unless_present = "url")]
    pub command: Vec<OsString>,
    /// The address of a streamable HTTP server, in place of a command
    #[arg(long, env = "EDIC_MCP_URL", hide_env_values = true, conflicts_with = "command")]
    pub url: Option<chat::Url>,
    /// A header for that server, such as "Authorization: Bearer KEY". The flag may be repeated
    #[arg(long, env = "EDIC_MCP_HEADER", hide_env_values = true, requires = "url")]
    header: Vec<String>,
    /// What the user wants, if the client always has the same job. MCP does not tell
    #[arg(long, env = "EDIC_QUERY", hide_env_values = true)]
    pub query: Option<String>,
    /// Call the `edic serve` at this address, instead of loading the model
    #[arg(long, env = "EDIC_GUARD_URL", hide_env_values = true, value_name = "URL")]
    pub guard_url: Option<chat::Url>,
    /// Its key
    #[arg(long, env = "EDIC_GUARD_API_KEY", hide_env_values = true, value_name = "KEY")]
    pub guard_api_key: Option<String>,
    /// How long the guard may take over a message, before the client gets an error in its place
    #[arg(long, env = "EDIC_GUARD_TIMEOUT", default_value = "120", value_name = "SECONDS", value_parser = seconds)]
    pub guard_timeout: Duration,
    #[command(flatten)]
    pub model: ModelOptions,
}

impl Mcp {
    /// They are parsed here, because clap's error would quote the key.
    pub fn headers(&self) -> anyhow::Result<HeaderMap> {
        let header = |text: &String| {
            let (name, value) = text.split_once(':')?;
            Some((name.trim().parse::<HeaderName>().ok()?, value.trim().parse().ok()?))
        };
        self.header.iter().map(header).collect::<Option<_>>().context("--header takes `Name: value`")
    }
}
