//! `edic mcp`: stands between an MCP client and a server, and cleans all the text that the server sends.

mod cleaner;
mod http;
mod message;

use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, Command, ExitCode, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures_util::future::OptionFuture;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc::{Receiver, Sender, WeakSender, channel};

use crate::config::Mcp;
use cleaner::Cleaner;

const MAX_MESSAGE_BYTES: usize = 64 << 20;
/// How long a server has to finish when the connection ends.
const GRACE: Duration = Duration::from_secs(1);
const QUEUED_MESSAGES: usize = 16;
/// JSON-RPC's code for an internal error.
const INTERNAL_ERROR: i32 = -32603;

pub fn run(options: &Mcp) -> Result<ExitCode> {
    let (cleaner, runtime) = (Cleaner::open(options)?, tokio::runtime::Runtime::new()?);
    let ((to_server, outgoing), (incoming, from_server)) = (channel(QUEUED_MESSAGES), channel(QUEUED_MESSAGES));
    let refusals = to_server.downgrade();
    std::thread::spawn(move || read_lines(std::io::stdin(), &to_server));
    let (mut child, mut relay) = (None, None);
    match options.url.clone() {
        Some(url) => relay = Some(runtime.spawn(http::relay(url, options.headers()?, outgoing, incoming))),
        None => child = Some(start(&options.command, outgoing, incoming)?),
    }
    let ended = runtime.block_on(async {
        let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        tokio::select! {
            ended = forward(&cleaner, from_server, refusals) => ended?,
            _ = terminate.recv() => return Ok(()),
            _ = interrupt.recv() => return Ok(()),
        }
        OptionFuture::from(relay).await.unwrap_or(Ok(Ok(())))?
    });
    let status = child.map(stop).transpose()?;
    runtime.shutdown_background();
    ended.map(|()| ExitCode::from(status.map_or(0, |status| status.code().unwrap_or(1) as u8)))
}

/// Gives the server a moment to end by itself, and leaves none running.
fn stop(mut child: Child) -> std::io::Result<ExitStatus> {
    let deadline = Instant::now() + GRACE;
    while child.try_wait()?.is_none() && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(10));
    }
    child.kill().and_then(|()| child.wait())
}

/// Its input closes when the client's does, which is MCP's signal to stop.
fn start(command: &[std::ffi::OsString], mut outgoing: Receiver<String>, incoming: Sender<String>) -> Result<Child> {
    let mut child = Command::new(&command[0]);
    // The server is not trusted with edic's settings, which hold keys.
    let settings = std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"EDIC_"));
    settings.for_each(|(name, _)| _ = child.env_remove(name));
    let child = child.args(&command[1..]).stdin(Stdio::piped()).stdout(Stdio::piped());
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
        let mut bytes = Vec::new();
        while input.by_ref().take(MAX_MESSAGE_BYTES as u64 + 1).read_until(b'\n', &mut bytes)? > 0 {
            ensure!(bytes.len() <= MAX_MESSAGE_BYTES, "a message is past {MAX_MESSAGE_BYTES} bytes");
            let line = String::from_utf8_lossy(&bytes);
            if !line.trim().is_empty() && lines.blocking_send(line.trim_end().to_owned()).is_err() {
                break;
            }
            bytes.clear();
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
