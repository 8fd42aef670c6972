//! A client of an OpenAI-compatible chat endpoint.

use std::error::Error as _;
use std::time::Duration;

use reqwest::StatusCode;
pub use reqwest::Url;
use serde::{Deserialize, Serialize};

use crate::api::{FinishReason, Usage};

const MAX_REPLY_BYTES: usize = 4 << 20;

/// None of these quotes the address, the key or a body.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("{0}")]
    Unreached(String),
    #[error("it answered {0}")]
    Status(StatusCode),
    #[error("its reply is not a finished chat completion")]
    Reply,
}

impl From<reqwest::Error> for Failure {
    fn from(error: reqwest::Error) -> Self {
        let error = error.without_url();
        let root = std::iter::successors(error.source(), |&cause| cause.source()).last();
        Self::Unreached(root.map_or_else(|| error.to_string(), ToString::to_string))
    }
}

#[derive(Clone, Serialize)]
pub struct Message {
    pub role: &'static str,
    pub content: String,
}

#[derive(Clone, Serialize)]
pub struct Request {
    pub messages: Vec<Message>,
    pub max_tokens: usize,
    pub temperature: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub seed: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub response_format: Option<serde_json::Value>,
}

pub struct Answer {
    pub text: String,
    pub finish: FinishReason,
    pub usage: Usage,
}

#[derive(Deserialize)]
struct Completion {
    choices: (Choice,),
    usage: Option<Counts>,
}

#[derive(Deserialize)]
struct Choice {
    message: Content,
    finish_reason: FinishReason,
}

#[derive(Deserialize)]
struct Content {
    content: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Counts {
    prompt_tokens: usize,
    completion_tokens: usize,
}

#[derive(Clone)]
pub struct Endpoint {
    client: reqwest::Client,
    url: Url,
    model: String,
    key: Option<String>,
}

impl Endpoint {
    /// `url` ends in `/v1`, or in `/v1/chat/completions`.
    pub fn new(mut url: Url, model: String, key: Option<String>, timeout: Duration) -> Result<Self, Failure> {
        const ROUTE: &str = "/chat/completions";
        if !matches!(url.scheme(), "http" | "https") {
            return Err(Failure::Unreached("the address must start with http:// or https://".into()));
        }
        url.set_path(&format!("{}{ROUTE}", url.path().trim_end_matches('/').trim_end_matches(ROUTE)));
        let client = reqwest::Client::builder().timeout(timeout).redirect(reqwest::redirect::Policy::none()).build()?;
        Ok(Self { client, url, model, key })
    }

    pub async fn complete(&self, request: &Request) -> Result<Answer, Failure> {
        let mut body = serde_json::json!(request);
        body["model"] = self.model.clone().into();
        let post = self.client.post(self.url.clone()).json(&body);
        let mut reply = self.key.iter().fold(post, |post, key| post.bearer_auth(key)).send().await?;
        if !reply.status().is_success() {
            return Err(Failure::Status(reply.status()));
        }
        let mut body = Vec::new();
        while let Some(chunk) = reply.chunk().await? {
            (body.len() + chunk.len() <= MAX_REPLY_BYTES).then(|| body.extend(chunk)).ok_or(Failure::Reply)?;
        }
        let Completion { choices: (choice,), usage } = serde_json::from_slice(&body).map_err(|_| Failure::Reply)?;
        let Counts { prompt_tokens: input_tokens, completion_tokens: output_tokens } = usage.unwrap_or_default();
        let usage = Usage { input_tokens, output_tokens };
        Ok(Answer { text: choice.message.content, finish: choice.finish_reason, usage })
    }
}
