//! `edic mcp`: stands between an MCP client and a server, and cleans all the text that the server sends.

mod cleaner;
mod http;
mod message;

use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, Command, ExitCode, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::value::RawValue;
use serde_json::{Value, json};
use tokio::sync::mpsc::{Receiver, Sender, WeakSender, channel};

use crate::config::Mcp;
use cleaner::Cleaner;

const MAX_MESSAGE_BYTES: usize = 64 << 20;
const QUEUED_MESSAGES: usize = 16;
/// JSON-RPC's code for an internal error.
const INTERNAL_ERROR: i32 = -32603;

pub fn run(options: &Mcp) -> Result<ExitCode> {
    let (cleaner, runtime) = (Cleaner::open(options)?, tokio::runtime::Runtime::new()?);
    let ((to_server, outgoing), (incoming, from_server)) = (channel(QUEUED_MESSAGES), channel(QUEUED_MESSAGES));
    let refusals = to_server.downgrade();
    std::thread::spawn(move || read_lines(std::io::stdin(), &to_server));
    let Some(url) = options.url.clone() else {
        let mut child = start(&options.command, outgoing, incoming)?;
        runtime.block_on(forward(&cleaner, from_server, refusals))?;
        return Ok(child.wait()?.code().map_or(ExitCode::FAILURE, |code| ExitCode::from(code as u8)));
    };
    let relay = http::relay(url, options.header.iter().cloned().collect(), outgoing, incoming);
    let relay = runtime.spawn(relay);
    runtime.block_on(async { forward(&cleaner, from_server, refusals).await.and(relay.await?) })?;
    Ok(ExitCode::SUCCESS)
}

/// Its input closes when the client's does, which is MCP's signal to stop.
fn start(command: &[std::ffi::OsString], mut outgoing: Receiver<String>, incoming: Sender<String>) -> Result<Child> {
    let mut child = Command::new(&command[0]);
    // The server is not trusted with the guard's key.
    let child = child.args(&command[1..]).env_remove("EDIC_GUARD_API_KEY").stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut child = child.spawn().with_context(|| format!("cannot start {}", command[0].display()))?;
    let (mut input, output) = child.stdin.take().zip(child.stdout.take()).context("the server has no pipes")?;
    std::thread::spawn(move || {
        std::iter::from_fn(|| outgoing.blocking_recv()).try_for_each(|line| input.write_all((line + "\n").as_bytes()))
    });
    std::thread::spawn(move || read_lines(output, &incoming));
    Ok(child)
}

/// Sends each line on, until the input ends or a line cannot be read.
fn read_lines(input: impl Read, lines: &Sender<String>) {
    let mut input = BufReader::new(input);
    let mut read = || -> Result<()> {
        let mut line = String::new();
        while input.by_ref().take(MAX_MESSAGE_BYTES as u64 + 1).read_line(&mut line)? > 0 {
            ensure!(line.len() <= MAX_MESSAGE_BYTES, "a message is past {MAX_MESSAGE_BYTES} bytes");
            if !line.trim().is_empty() && lines.blocking_send(line.trim_end().to_owned()).is_err() {
                break;
            }
            line.clear();
        }
        Ok(())
    };
    read().unwrap_or_else(|cause| eprintln!("edic: the MCP connection ends: {cause:#}"));
}

fn error_for(id: &Value, message: &str) -> String {
    json!({"jsonrpc": "2.0", "id": id, "error": {"code": INTERNAL_ERROR, "message": message}}).to_string()
}

/// Gives the client each message when it has been cleaned, and never one that could not be.
async fn forward(cleaner: &Cleaner, mut from_server: Receiver<String>, to_server: WeakSender<String>) -> Result<()> {
    while let Some(line) = from_server.recv().await {
        let batch = serde_json::from_str::<Vec<&RawValue>>(&line).map(|batch| batch.into_iter().map(RawValue::get));
        for text in batch.map_or_else(|_| vec![&*line], Iterator::collect) {
            let cause = match cleaner.clean(text).await {
                Ok(cleaned) => {
                    writeln!(std::io::stdout(), "{cleaned}")?;
                    continue;
                }
                Err(cause) => cause,
            };
            // The cause can quote the message, so the client's model is not shown it.
            eprintln!("edic: a message from the MCP server was held back: {}", format!("{cause:#}").escape_debug());
            let Ok(Envelope { id: Some(id), method }) = serde_json::from_str(text) else { continue };
            let refusal = error_for(&id, "edic could not check this message, and held it back; its log has the cause");
            match (method, to_server.upgrade()) {
                (None, _) => writeln!(std::io::stdout(), "{refusal}")?,
                (Some(_), Some(server)) => drop(server.try_send(refusal)),
                (Some(_), None) => {}
            }
        }
    }
    Ok(())
}

#[derive(serde::Deserialize)]
struct Envelope {
    id: Option<Value>,
    method: Option<serde::de::IgnoredAny>,
}
