//! Speaks MCP's streamable HTTP to a server, for a client that speaks lines.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Result, ensure};
use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use futures_util::TryStreamExt;
use reqwest::header::{ACCEPT, CONTENT_TYPE, HeaderMap, HeaderValue};
use reqwest::{Method, RequestBuilder, Response, Url};
use serde_json::Value;
use tokio::sync::mpsc::{Receiver, Sender};
use tokio::task::AbortHandle;

use super::{MAX_MESSAGE_BYTES, error_for};

const SESSION: &str = "mcp-session-id";
/// For a notification to be taken, and for open requests once the client has gone.
const PATIENCE: Duration = Duration::from_secs(10);
const RECONNECTION_PAUSE: Duration = Duration::from_secs(1);
const VERSION: &str = "mcp-protocol-version";

struct Server {
    client: reqwest::Client,
    url: Url,
    replies: Sender<String>,
    /// The session and the version that the handshake settled, in the revisions that have one.
    settled: Mutex<HeaderMap>,
    /// Each tool's input schema, which says what arguments also go in headers.
    schemas: Mutex<HashMap<String, Value>>,
}

/// Runs until `messages` ends and the last request has its reply or is given up.
pub async fn relay(
    url: Url,
    headers: HeaderMap,
    mut messages: Receiver<String>,
    replies: Sender<String>,
) -> Result<()> {
    let client = reqwest::Client::builder().default_headers(headers).redirect(reqwest::redirect::Policy::none());
    let (settled, schemas) = Default::default();
    let server = Arc::new(Server { client: client.build()?, url, replies, settled, schemas });
    let (mut requests, mut listening) = (tokio::task::JoinSet::new(), tokio::task::JoinSet::new());
    let mut open = HashMap::<String, AbortHandle>::new();
    while let Some(line) = messages.recv().await {
        let (message, server) = (serde_json::from_str::<Value>(&line).unwrap_or_default(), server.clone());
        while requests.try_join_next().is_some() {}
        open.retain(|_, request| !request.is_finished());
        let has_session = server.settled.lock().is_ok_and(|settled| !settled.is_empty());
        match message["method"].as_str() {
            Some(_) if !message["id"].is_null() => {
                open.insert(message["id"].to_string(), requests.spawn(async move { server.ask(line, &message).await }));
            }
            // Without a handshake, a request is cancelled by closing its stream.
            Some("notifications/cancelled") if !has_session => {
                open.remove(&message["params"]["requestId"].to_string()).inspect(|request| request.abort());
            }
            method => {
                if let Err(cause) = server.post(line, &message).await {
                    eprintln!("edic: the MCP server did not take a message: {cause:#}");
                }
                if method == Some("notifications/initialized") {
                    // A server need not offer this stream.
                    listening.spawn(async move {
                        server.read(server.send(server.request(Method::GET)).await?, &Value::Null).await
                    });
                }
            }
        }
    }
    tokio::time::timeout(PATIENCE, requests.join_all()).await.ok();
    if server.settled.lock().is_ok_and(|settled| settled.contains_key(SESSION)) {
        server.send(server.request(Method::DELETE).timeout(PATIENCE)).await.ok();
    }
    Ok(())
}

impl Server {
    fn request(&self, method: Method) -> RequestBuilder {
        let settled = self.settled.lock().map(|settled| settled.clone()).unwrap_or_default();
        self.client
            .request(method, self.url.clone())
            .headers(settled)
            .header(ACCEPT, "application/json, text/event-stream")
    }

    async fn send(&self, request: RequestBuilder) -> Result<Response> {
        Ok(request.send().await.map_err(reqwest::Error::without_url)?)
    }

    /// A request always gets a reply, if only an error of ours.
    async fn ask(&self, line: String, request: &Value) {
        if request["method"] == "initialize" {
            self.settled.lock().map(|mut settled| settled.clear()).ok();
        }
        if let Err(cause) = async { self.read(self.post(line, request).await?, request).await }.await {
            self.replies.send(error_for(&request["id"], &format!("the MCP server failed: {cause:#}"))).await.ok();
        }
    }

    async fn post(&self, line: String, message: &Value) -> Result<Response> {
        let (mut post, params) =
            (self.request(Method::POST).header(CONTENT_TYPE, "application/json"), &message["params"]);
        if let Some(version) = params["_meta"]["io.modelcontextprotocol/protocolVersion"].as_str() {
            let name = [&params["name"], &params["uri"], &params["taskId"]].into_iter().find(|name| name.is_string());
            let mut headers = vec![("mcp-method".to_owned(), &message["method"])];
            headers.extend(name.map(|name| ("mcp-name".into(), name)));
            let schema = self.schemas.lock().ok().and_then(|all| all.get(params["name"].as_str()?).cloned());
            mirrored(&schema.unwrap_or_default(), &params["arguments"], &mut headers);
            post = headers
                .into_iter()
                .fold(post.header(VERSION, version), |post, (name, value)| post.header(name, spelled(value)));
        }
        let is_request = !(message["id"].is_null() || message["method"].is_null());
        let response = self.send(if is_request { post } else { post.timeout(PATIENCE) }.body(line)).await?;
        if let (Some(session), Ok(mut settled)) = (response.headers().get(SESSION), self.settled.lock())
            && message["method"] == "initialize"
        {
            settled.insert(SESSION, session.clone());
        }
        Ok(response)
    }

    /// Passes on messages up to the reply to `request`. A stream that ends before it is taken up where it stopped.
    async fn read(&self, mut response: Response, request: &Value) -> Result<()> {
        let mut last_event = None;
        while !self.read_once(response, request, &mut last_event).await? {
            ensure!(last_event.is_some() || request.is_null(), "its stream ended before the reply");
            tokio::time::sleep(RECONNECTION_PAUSE).await;
            let resumed = last_event.iter().fold(self.request(Method::GET), |get, id| get.header("last-event-id", id));
            response = self.send(resumed).await?;
        }
        Ok(())
    }

    /// Says whether `response` had the reply.
    async fn read_once(&self, response: Response, request: &Value, last_event: &mut Option<String>) -> Result<bool> {
        let (status, pending) = (response.status(), &AtomicUsize::new(0));
        let is_stream =
            response.headers().get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"text/event-stream"));
        let bytes =
            response.bytes_stream().map_err(|error| std::io::Error::other(error.without_url())).and_then(|chunk| {
                let fits = pending.fetch_add(chunk.len(), Ordering::Relaxed) + chunk.len() <= MAX_MESSAGE_BYTES;
                std::future::ready(fits.then_some(chunk).ok_or_else(|| std::io::Error::other("a message is too long")))
            });
        if !is_stream {
            let body = String::from_utf8(bytes.map_ok(Vec::from).try_concat().await?)?;
            ensure!(self.pass_on(body, request).await?, "it answered {status}, with no reply to the request");
            return Ok(true);
        }
        let mut events = std::pin::pin!(sse_stream::SseStream::from_bytes_stream(bytes));
        while let Some(event) = events.try_next().await? {
            pending.store(0, Ordering::Relaxed);
            *last_event = event.id.or(last_event.take());
            if self.pass_on(event.data.unwrap_or_default(), request).await? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Says whether it is the reply to `request`.
    async fn pass_on(&self, mut text: String, request: &Value) -> Result<bool> {
        let mut message = serde_json::from_str::<Value>(&text).unwrap_or_default();
        if message["jsonrpc"].is_null() {
            return Ok(false);
        }
        let is_reply = message["method"].is_null() && !request.is_null();
        if is_reply && message["id"] != request["id"] {
            // A server that refuses a request unread does not know its id.
            message["id"] = request["id"].clone();
            text = message.to_string();
        }
        let result = &message["result"];
        if let (Some(version), Ok(mut settled)) = (result["protocolVersion"].as_str(), self.settled.lock())
            && request["method"] == "initialize"
        {
            settled.insert(VERSION, HeaderValue::from_str(version)?);
        }
        if let (Some(tools), Ok(mut schemas)) = (result["tools"].as_array(), self.schemas.lock()) {
            schemas.extend(
                tools.iter().filter_map(|tool| Some((tool["name"].as_str()?.into(), tool["inputSchema"].clone()))),
            );
        }
        // In JSON, a line break can stand only between tokens.
        self.replies.send(text.replace(['\r', '\n'], " ")).await?;
        Ok(is_reply)
    }
}

/// Gathers the arguments that `schema` wants in headers.
fn mirrored<'a>(schema: &Value, value: &'a Value, headers: &mut Vec<(String, &'a Value)>) {
    headers.extend(
        schema["x-mcp-header"].as_str().filter(|_| !value.is_null()).map(|name| (format!("mcp-param-{name}"), value)),
    );
    for (name, inner) in schema["properties"].as_object().into_iter().flatten() {
        mirrored(inner, &value[name], headers);
    }
}

fn spelled(value: &Value) -> String {
    let text = value.as_str().map_or_else(|| value.to_string(), String::from);
    let is_plain =
        text.bytes().all(|byte| (b' '..=b'~').contains(&byte)) && text == text.trim() && !text.starts_with("=?");
    if is_plain { text } else { format!("=?base64?{}?=", BASE64_STANDARD.encode(text)) }
}
