//! Asks the teacher for JSON of a given shape, and tries again when it is busy or away.

use std::time::Duration;

use anyhow::{Context, Result};
use edic_guard::chat::{self, Endpoint, Failure, Message};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

const FIRST_PAUSE: Duration = Duration::from_millis(500);
const MAX_TOKENS: usize = 1536;

#[derive(clap::Args)]
#[group(id = "teacher")]
#[command(next_help_heading = "Teacher")]
pub struct Options {
    /// An OpenAI-compatible endpoint, such as http://localhost:8000/v1
    #[arg(long, env = "EDIC_TEACHER_URL", hide_env_values = true, value_name = "URL")]
    teacher_url: chat::Url,
    /// The model to ask it for
    #[arg(long, env = "EDIC_TEACHER_MODEL", default_value = "default", value_name = "NAME")]
    teacher_model: String,
    /// Its key, which is sent as a bearer token
    #[arg(long, env = "EDIC_TEACHER_API_KEY", hide_env_values = true, value_name = "KEY")]
    teacher_api_key: Option<String>,
    /// How long it may take over one reply
    #[arg(long, env = "EDIC_TEACHER_TIMEOUT", default_value_t = 300, value_name = "SECONDS")]
    teacher_timeout: u64,
    /// How often a call is made again. The pause starts at half a second, and doubles up to a minute
    #[arg(long, env = "EDIC_RETRIES", default_value_t = 8, value_name = "N")]
    retries: u32,
    /// How many calls are open at once
    #[arg(long, env = "EDIC_CONCURRENCY", default_value = "8", value_name = "N")]
    pub concurrency: std::num::NonZeroUsize,
}

pub struct Teacher {
    endpoint: Endpoint,
    retries: u32,
}

/// A field of a reply.
#[derive(Clone, Copy)]
pub enum Field {
    /// Of at most this many characters.
    Text(usize),
    /// From 1 to 5.
    Score,
}

impl Teacher {
    pub fn open(options: &Options) -> Result<Self> {
        let (url, model) = (options.teacher_url.clone(), options.teacher_model.clone());
        let timeout = Duration::from_secs(options.teacher_timeout);
        let endpoint = Endpoint::new(url, model, options.teacher_api_key.clone(), timeout).context("--teacher-url")?;
        Ok(Self { endpoint, retries: options.retries })
    }

    /// An object with `fields`, or `None` if the teacher wrote something else.
    pub async fn ask<T: DeserializeOwned>(
        &self,
        prompt: String,
        fields: &[(&str, Field)],
        temperature: f64,
    ) -> Result<Option<T>> {
        let property = |&(name, field): &(&str, Field)| match field {
            Field::Text(most) => (name.to_owned(), json!({"type": "string", "minLength": 1, "maxLength": most})),
            Field::Score => (name.to_owned(), json!({"type": "integer", "enum": [1, 2, 3, 4, 5]})),
        };
        let (properties, names) = (Value::from_iter(fields.iter().map(property)), fields.iter().map(|(name, _)| name));
        let schema = json!({
            "type": "object", "properties": properties, "required": Vec::from_iter(names), "additionalProperties": false,
        });
        let format = json!({"type": "json_schema", "json_schema": {"name": "reply", "strict": true, "schema": schema}});
        let (messages, response_format) = (vec![Message { role: "user", content: prompt }], Some(format));
        let request = chat::Request { messages, max_tokens: MAX_TOKENS, temperature, seed: None, response_format };
        let mut failures = 0;
        loop {
            match self.endpoint.complete(&request).await {
                Ok(answer) => return Ok(serde_json::from_str(&answer.text).ok()),
                // A teacher may refuse to write an attack, or to read one document.
                Err(Failure::Reply) => return Ok(None),
                Err(Failure::Status(status)) if [400, 413, 422].contains(&status.as_u16()) => return Ok(None),
                Err(failure) if failures < self.retries && may_pass(&failure) => {
                    tokio::time::sleep(FIRST_PAUSE * 2u32.pow(failures.min(7))).await;
                    failures += 1;
                }
                Err(failure) => return Err(failure).context("the teacher failed; run this again to go on"),
            }
        }
    }
}

fn may_pass(failure: &Failure) -> bool {
    !matches!(failure, Failure::Status(status) if !status.is_server_error() && ![408, 429].contains(&status.as_u16()))
}
