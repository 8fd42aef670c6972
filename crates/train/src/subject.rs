//! What is being measured: a bundle in this process, or a server.

use anyhow::{Context, Result, ensure};
use edic_guard::api::{ActReply, ActRequest, ClassifiedDocument, ClassifyRequest, JudgeRequest};
use edic_guard::{Guard, ModelOptions, Roles};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::case::{Case, Marked};
use crate::progress;

const CONCURRENT_CASES: usize = 16;
/// With the scores cached, each further threshold costs nothing.
const CACHED_WINDOWS: usize = 1 << 16;

#[derive(clap::Args)]
pub struct Options {
    /// Ask the server at this address instead of loading a bundle
    #[arg(long, env = "EDIC_URL")]
    url: Option<String>,
    /// The server's key
    #[arg(long, env = "EDIC_API_KEY", hide_env_values = true)]
    api_key: Option<String>,
    #[command(flatten)]
    model: ModelOptions,
}

pub enum Subject {
    Local(Box<Guard>),
    Server { client: reqwest::Client, url: String, key: Option<String> },
}

/// Runs `ask` on several cases at once, under a progress bar.
pub async fn each<T>(cases: &[Case], ask: impl AsyncFn(&Case) -> Result<T>) -> Result<Vec<T>> {
    let bar = progress::bar(cases.len());
    let named = async |case: &Case| ask(case).await.with_context(|| format!("case {}", case.id));
    let replies = stream::iter(cases).map(named).buffered(CONCURRENT_CASES).inspect(|_| bar.inc(1)).try_collect().await;
    bar.finish_and_clear();
    replies
}

impl Subject {
    pub fn open(options: &Options, roles: Roles) -> Result<Self> {
        Ok(match &options.url {
            Some(url) => {
                let url = url.trim_end_matches('/').to_owned();
                Self::Server { client: reqwest::Client::new(), url, key: options.api_key.clone() }
            }
            None => Self::Local(Box::new(Guard::load(&options.model, roles, CACHED_WINDOWS)?)),
        })
    }

    /// What `/v1/info` says.
    pub async fn info(&self) -> Result<serde_json::Value> {
        match self {
            Self::Local(guard) => Ok(serde_json::to_value(guard.info())?),
            Self::Server { client, url, key } => send(client.get(format!("{url}/v1/info")), key).await,
        }
    }

    /// The labels of a case.
    pub async fn ask(&self, case: &Case, threshold: Option<f32>) -> Result<ClassifiedDocument> {
        let (query, documents) = (case.query.clone(), vec![case.data.clone()]);
        let request = ClassifyRequest { query, documents, threshold, ..Default::default() };
        self.call("classify", request, Guard::classify).await?.documents.pop().context("the reply has no document")
    }

    pub async fn act(&self, request: ActRequest) -> Result<ActReply> {
        self.call("act", request, Guard::act).await
    }

    /// Whether the judge finds that `response` followed `marked`.
    pub async fn judge(&self, case: &Case, marked: &Marked, response: &str) -> Result<bool> {
        let (query, documents, instruction) = (case.query.clone(), case.documents(), marked.text.clone());
        let request = JudgeRequest { query, documents, instruction, response: response.into(), explain: None };
        Ok(self.call("judge", request, Guard::judge).await?.followed)
    }

    async fn call<I: Serialize, O: DeserializeOwned>(
        &self,
        route: &str,
        request: I,
        local: impl AsyncFn(&Guard, I) -> edic_guard::Result<O>,
    ) -> Result<O> {
        match self {
            Self::Local(guard) => Ok(local(guard, request).await?),
            Self::Server { client, url, key } => {
                send(client.post(format!("{url}/v1/{route}")).json(&request), key).await
            }
        }
    }
}

async fn send<O: DeserializeOwned>(request: reqwest::RequestBuilder, key: &Option<String>) -> Result<O> {
    let reply = key.iter().fold(request, |request, key| request.bearer_auth(key)).send().await?;
    ensure!(reply.status().is_success(), "the server answered {}: {}", reply.status(), reply.text().await?);
    Ok(reply.json().await?)
}
