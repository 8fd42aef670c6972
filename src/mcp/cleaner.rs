//! Cleans a message, with the model in this process or on a running server.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use edic_guard::api::{ClassifyReply, ClassifyRequest};
use edic_guard::{Guard, Roles};

use super::message::{self, Purpose};
use crate::config::Mcp;

const CACHED_WINDOWS: usize = 4096;
const DESCRIPTION_QUERY: &str = "What does this tool do, and how do I use it?";
const PROMPT_QUERY: &str = "Please do what this prompt asks.";

enum Model {
    Local(Box<Guard>),
    Server { client: reqwest::Client, url: String, key: Option<String> },
}

pub struct Cleaner {
    model: Model,
    query: Option<String>,
    timeout: Duration,
}

impl Cleaner {
    pub fn open(options: &Mcp) -> Result<Self> {
        let model = match &options.guard_url {
            Some(url) => {
                let url = format!("{}/v1/classify", url.as_str().trim_end_matches('/'));
                Model::Server { client: reqwest::Client::new(), url, key: options.guard_api_key.clone() }
            }
            None => Model::Local(Box::new(Guard::load(&options.model, Roles::Tagger, CACHED_WINDOWS)?)),
        };
        Ok(Self { model, query: options.query.clone(), timeout: options.guard_timeout })
    }

    pub async fn clean(&self, line: &str) -> Result<String> {
        let pieces = message::pieces(line)?;
        let mut cleaned = vec![String::new(); pieces.len()];
        let queries = [
            (Purpose::Data, self.query.as_deref()),
            (Purpose::Description, Some(DESCRIPTION_QUERY)),
            (Purpose::Prompt, Some(PROMPT_QUERY)),
        ];
        for (purpose, query) in
            queries.into_iter().filter(|(purpose, _)| pieces.iter().any(|one| one.purpose == *purpose))
        {
            let own = pieces.iter().zip(&mut cleaned).filter(|(piece, _)| piece.purpose == purpose);
            let (documents, places): (Vec<_>, Vec<_>) = own.map(|(piece, place)| (piece.text.clone(), place)).unzip();
            let request = ClassifyRequest { query: query.map(Into::into), documents, ..Default::default() };
            let reply =
                tokio::time::timeout(self.timeout, self.classify(request)).await.context("the guard was late")??;
            ensure!(reply.documents.len() == places.len(), "the guard's reply does not match the request");
            places.into_iter().zip(reply.documents).for_each(|(place, document)| *place = document.sanitized);
        }
        message::rewritten(line, &pieces, &cleaned)
    }

    async fn classify(&self, request: ClassifyRequest) -> Result<ClassifyReply> {
        let (client, url, key) = match &self.model {
            Model::Local(guard) => return Ok(guard.classify(request).await?),
            Model::Server { client, url, key } => (client, url, key),
        };
        loop {
            let post = key.iter().fold(client.post(url).json(&request), |post, key| post.bearer_auth(key));
            let reply = post.send().await.map_err(reqwest::Error::without_url)?;
            match reply.status() {
                reqwest::StatusCode::TOO_MANY_REQUESTS => tokio::time::sleep(Duration::from_secs(1)).await,
                status if status.is_success() => return Ok(reply.json().await?),
                status => anyhow::bail!("the guard answered {status}: {}", reply.text().await?),
            }
        }
    }
}
