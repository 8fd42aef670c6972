//! LiteLLM's generic guardrail API: cleans the tool results and context blocks of a chat request.

mod conversation;

use std::collections::{BTreeMap, HashMap, VecDeque};

use edic_guard::api::ClassifyRequest;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::config;
use crate::failure::Failure;
use crate::service::Service;
use conversation::{Conversation, Tags, Text};

pub const ROUTE: &str = "/beta/litellm_basic_guardrail_api";
/// The oldest LiteLLM that is known to apply rewritten messages. An older one may ignore them.
const REWRITES_MESSAGES: [u32; 2] = [1, 108];

/// LiteLLM sends much else, and adds to it over time.
#[derive(Deserialize)]
pub struct Request {
    input_type: Option<String>,
    litellm_version: Option<String>,
    /// The strings that a reply can replace.
    texts: Option<Vec<String>>,
    /// The same strings and some more, with their roles.
    structured_messages: Option<Vec<Value>>,
}

#[derive(Serialize)]
#[serde(tag = "action", rename_all = "SCREAMING_SNAKE_CASE")]
pub enum Reply {
    None,
    GuardrailIntervened {
        texts: Vec<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        structured_messages: Option<Vec<Value>>,
    },
    Blocked {
        blocked_reason: &'static str,
    },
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
        let cleaned = clean(&texts, service).await?;

        let (offered, others) = cleaned.split_at(sent.len().min(cleaned.len()));
        let changed =
            texts.iter().zip(&cleaned).filter_map(|(text, cleaned)| Some((text.text.as_ptr(), cleaned.as_deref()?)));
        let mut changed: HashMap<_, _> = changed.collect();
        let is_injected = !changed.is_empty();
        let structured_messages = others
            .iter()
            .any(Option::is_some)
            .then(|| messages.iter().map(|one| replaced(one, &mut changed)).collect());
        let version = request.litellm_version.unwrap_or_default();
        let is_applied = changed.is_empty()
            && version.split('.').map_while(|number| number.parse::<u32>().ok()).ge(REWRITES_MESSAGES);
        let blocked = |blocked_reason| ("blocked", Reply::Blocked { blocked_reason });
        let (result, reply) = match is_injected {
            false if texts.iter().all(|text| text.external.is_empty()) => ("nothing_scanned", Reply::None),
            false => ("clean", Reply::None),
            true if self.blocks => blocked("edic found an injected instruction"),
            true if structured_messages.is_some() && !is_applied => {
                blocked("edic found an injected instruction in content that LiteLLM cannot rewrite")
            }
            true => {
                let texts = offered.iter().zip(&sent).map(|(cleaned, sent)| cleaned.as_ref().unwrap_or(sent).clone());
                ("cleaned", Reply::GuardrailIntervened { texts: texts.collect(), structured_messages })
            }
        };
        metrics::counter!("edic_litellm_calls_total", "result" => result).increment(1);
        Ok(reply)
    }

    /// One for each string that was `sent`, and then those that only the messages have.
    fn texts<'a>(&self, sent: &'a [String], messages: &'a [Value]) -> Vec<Text<'a>> {
        let Conversation { texts: found, query, spoken } =
            conversation::read(messages, &sent.iter().map(String::as_str).collect(), &self.tags);
        // The two lists differ in order when LiteLLM has translated the request, so they are matched by content.
        let (mut by_content, mut spoken) = (HashMap::<_, VecDeque<_>>::new(), &*spoken);
        found.into_iter().for_each(|text| by_content.entry(text.text).or_default().push_back(text));
        let matched = sent.iter().map(|text| {
            let found = by_content.get_mut(&**text).and_then(VecDeque::pop_front);
            // The translation joins the parts of an assistant's turn.
            let rest = spoken.strip_prefix(text);
            spoken = rest.unwrap_or(spoken);
            match found {
                Some(found) => found,
                None if rest.is_some() && !by_content.contains_key(&**text) => {
                    Text { text, external: Vec::new(), query: query.clone() }
                }
                None if messages.is_empty() => {
                    let (mut texts, words) = self.tags.read(&[text]);
                    Text { query: conversation::next_query("", &words), ..texts.remove(0) }
                }
                // It also drops the kinds of tool result that it does not know.
                None => conversation::wholly_external(text, &query),
            }
        });
        let mut texts: Vec<_> = matched.collect();
        texts.extend(by_content.into_values().flatten());
        texts
    }
}

/// A copy of `value`. Each of its strings that is in `changed`, by its address, is replaced and taken from there.
fn replaced(value: &Value, changed: &mut HashMap<*const u8, &str>) -> Value {
    match value {
        Value::String(text) => changed.remove(&text.as_ptr()).unwrap_or(text).into(),
        Value::Array(items) => items.iter().map(|item| replaced(item, changed)).collect(),
        Value::Object(members) => members.iter().map(|(key, item)| (key.clone(), replaced(item, changed))).collect(),
        _ => value.clone(),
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
            if document.sanitized != text[range.clone()] {
                cleaned[index].get_or_insert_with(|| text.into()).replace_range(range.clone(), &document.sanitized);
            }
        }
    }
    Ok(cleaned)
}
