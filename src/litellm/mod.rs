//! LiteLLM's generic guardrail API: cleans the tool results and context blocks of a chat request.

mod conversation;

use std::collections::{BTreeMap, HashMap, VecDeque};

use edic_guard::api::{ClassifyRequest, Verdict};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::config;
use crate::failure::Failure;
use crate::service::Service;
use conversation::{Tags, Text};

pub const ROUTE: &str = "/beta/litellm_basic_guardrail_api";

/// LiteLLM sends much else, and adds to it over time.
#[derive(Deserialize)]
pub struct Request {
    input_type: Option<String>,
    /// The strings that a reply can replace.
    texts: Option<Vec<String>>,
    /// The same strings and some more, with their roles.
    structured_messages: Option<Vec<Value>>,
}

#[derive(Serialize)]
#[serde(tag = "action", rename_all = "SCREAMING_SNAKE_CASE")]
pub enum Reply {
    None,
    GuardrailIntervened { texts: Vec<String> },
    Blocked { blocked_reason: &'static str },
}

pub struct Guardrail {
    tags: Tags,
    blocks: bool,
}

impl Guardrail {
    pub fn new(options: &config::LiteLlm) -> anyhow::Result<Self> {
        Ok(Self { tags: Tags::new(&options.context_tags)?, blocks: options.litellm_block })
    }

    pub async fn answer(&self, request: Request, service: &Service) -> Result<Reply, Failure> {
        let (sent, messages) = (request.texts.unwrap_or_default(), request.structured_messages.unwrap_or_default());
        let is_request = request.input_type.as_deref() != Some("response");
        let texts = if is_request { self.texts(&sent, &messages) } else { Vec::new() };
        let mut cleaned = clean(&texts, service).await?;

        let (result, reply) = match cleaned.iter().rposition(Option::is_some) {
            None if texts.iter().all(|text| text.external.is_empty()) => ("nothing_scanned", Reply::None),
            None => ("clean", Reply::None),
            Some(_) if self.blocks => {
                ("blocked", Reply::Blocked { blocked_reason: "edic found an injected instruction" })
            }
            Some(last) if last >= sent.len() => {
                let blocked_reason = "edic found an injected instruction in content that LiteLLM cannot rewrite";
                ("blocked", Reply::Blocked { blocked_reason })
            }
            Some(_) => {
                let texts = cleaned.drain(..).zip(&sent).map(|(cleaned, sent)| cleaned.unwrap_or_else(|| sent.clone()));
                ("cleaned", Reply::GuardrailIntervened { texts: texts.collect() })
            }
        };
        metrics::counter!("edic_litellm_calls_total", "result" => result).increment(1);
        Ok(reply)
    }

    /// One for each string that was `sent`, and then those that only the messages have.
    fn texts<'a>(&self, sent: &'a [String], messages: &'a [Value]) -> Vec<Text<'a>> {
        // The two lists differ in order when LiteLLM has translated the request, so they are matched by content.
        let ((found, query), mut by_content) =
            (conversation::texts(messages, &self.tags), HashMap::<_, VecDeque<_>>::new());
        found.into_iter().for_each(|text| by_content.entry(text.text).or_default().push_back(text));
        let matched = sent.iter().map(|text| match by_content.get_mut(&**text).and_then(VecDeque::pop_front) {
            Some(found) => found,
            None if messages.is_empty() => {
                let (mut texts, query) = self.tags.read(&[text]);
                Text { query, ..texts.remove(0) }
            }
            // The translation drops the kinds of tool result that it does not know.
            None => conversation::wholly_external(text, &query),
        });
        let mut texts: Vec<_> = matched.collect();
        texts.extend(by_content.into_values().flatten());
        texts
    }
}

/// Each text after cleaning, if that changed it.
async fn clean(texts: &[Text<'_>], service: &Service) -> Result<Vec<Option<String>>, Failure> {
    let mut by_query = BTreeMap::<&str, Vec<_>>::new();
    for (index, text) in texts.iter().enumerate() {
        // From the end, so that a replacement moves no range that is still to come.
        text.external.iter().rev().for_each(|range| by_query.entry(&text.query).or_default().push((index, range)));
    }
    let mut cleaned = vec![None::<String>; texts.len()];
    for (query, pieces) in by_query {
        let documents = pieces.iter().map(|&(index, range)| texts[index].text[range.clone()].to_owned()).collect();
        let reply = service.classify(ClassifyRequest { query: Some(query.into()), documents, ..Default::default() });
        for ((index, range), document) in pieces.into_iter().zip(reply.await?.documents) {
            let text = texts[index].text;
            if document.verdict == Verdict::Injected && document.sanitized != text[range.clone()] {
                cleaned[index].get_or_insert_with(|| text.into()).replace_range(range.clone(), &document.sanitized);
            }
        }
    }
    Ok(cleaned)
}
