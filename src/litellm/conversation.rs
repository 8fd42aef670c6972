//! Finds the external data in a chat, and the query that each piece answers to.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

use regex::Regex;
use serde_json::Value;

/// The turn before joins the query up to this length. The latest is cut in the middle at the second.
const HISTORY_BYTES: usize = 400;
const QUERY_BYTES: usize = 2000;
const SHORT_TURN_BYTES: usize = 40;

/// The tags that RAG puts around its passages.
pub struct Tags {
    opening: Regex,
    closing: Regex,
    /// What stands before and after a tag that is only spoken of, as in "the <context> tags".
    mention: [Regex; 2],
}

/// One string of a chat.
pub struct Text<'a> {
    pub text: &'a str,
    pub external: Vec<Range<usize>>,
    pub query: Arc<str>,
}

impl Tags {
    pub fn new(names: &[String]) -> Result<Self, regex::Error> {
        let names = Vec::from_iter(names.iter().map(|name| regex::escape(name.trim()))).join("|");
        Ok(Self {
            opening: Regex::new(&format!(r"(?i)<(?:{names})(\s[^<>]*)?>"))?,
            closing: Regex::new(&format!(r"(?i)</(?:{names})\s*>"))?,
            mention: [
                Regex::new(r"\w `?$")?,
                Regex::new(r"^(?:(?: and )?</[\w-]+>)?`? (?:XML )?(?:tag|block|element|section)s?\b")?,
            ],
        })
    }

    /// The whole block, and what of it is data: the first tag's attributes, and all up to the last closing tag.
    /// So a passage can neither end the block early nor, with a tag that is never closed, hide what follows.
    fn block(&self, text: &str) -> Option<(Range<usize>, [Range<usize>; 2])> {
        let is_in_prose = |tag: &Range<usize>| {
            self.mention[0].is_match(&text[text.floor_char_boundary(tag.start.saturating_sub(8))..tag.start])
        };
        let mention_end = |tag: &Range<usize>| Some(tag.end + self.mention[1].find(&text[tag.end..])?.end());
        // In a sentence, a tag is only spoken of if it is never closed, or if it is called a tag and a later one opens.
        let closed = self.closing.find_iter(text).last().map_or(0, |tag| tag.end());
        let final_opening = self.opening.find_iter(&text[..closed]).last().map_or(0, |tag| tag.start());
        let is_mention = |tag: Range<usize>| {
            let end = mention_end(&tag);
            is_in_prose(&tag) && (closed <= end.unwrap_or(tag.end) || end.is_some() && tag.start < final_opening)
        };
        let first = self.opening.captures_iter(text).find(|tag| !is_mention(tag.get_match().range()))?;
        let openings = self.opening.find_iter(text).filter(|tag| !is_mention(tag.range()));
        let (tag, attributes) = (first.get_match().range(), first.get(1).map_or(0..0, |found| found.range()));
        let last_opened = openings.last().map_or(tag.end, |last| last.end());
        let closing = self.closing.find_iter(&text[last_opened..]).last();
        let [start, end] = closing.map_or([text.len(); 2], |one| [one.start(), one.end()].map(|at| last_opened + at));
        Some((tag.start..end, [attributes, tag.end..start]))
    }

    /// The external ranges of each of a message's parts, and the message's own words.
    pub fn read<'a>(&self, parts: &[&'a str]) -> (Vec<Text<'a>>, String) {
        let (mut whole, mut start) = (parts.join("\n"), 0);
        let (block, data) = self.block(&whole).unwrap_or_default();
        let texts = parts.iter().map(|&text| {
            let at = start;
            start += text.len() + 1;
            let within =
                |range: &Range<usize>| [range.start, range.end].map(|edge| edge.saturating_sub(at).min(text.len()));
            let external = data.iter().map(within).filter(|[start, end]| start < end).map(|[start, end]| start..end);
            Text { text, external: external.collect(), query: Arc::default() }
        });
        let texts = texts.collect();
        whole.replace_range(block, "");
        (texts, whole.trim().to_owned())
    }
}

pub fn wholly_external<'a>(text: &'a str, query: &Arc<str>) -> Text<'a> {
    Text { text, external: std::iter::once(0..text.len()).collect(), query: query.clone() }
}

/// Gathers the strings of `content`, each with whether it is a tool's result or an attached document.
fn strings<'a>(content: &'a Value, external: bool, found: &mut Vec<(&'a str, bool)>) {
    match content {
        Value::String(text) if !text.is_empty() => found.push((text, external)),
        Value::Array(parts) => parts.iter().for_each(|part| strings(part, external, found)),
        Value::Object(_) => {
            let kind = content["type"].as_str().unwrap_or_default();
            let external = external || kind.ends_with("_result") || kind == "document";
            let source = &content["source"];
            let attached = if source["type"] == "text" { &source["data"] } else { &source["content"] };
            [&content["text"], &content["content"], attached]
                .into_iter()
                .for_each(|inner| strings(inner, external, found));
        }
        _ => {}
    }
}

/// The query after the user has said `latest`. What came before keeps its start, where the task usually is.
pub fn next_query(earlier: &str, latest: &str) -> Arc<str> {
    if latest.len() > QUERY_BYTES {
        let [head, tail] = [QUERY_BYTES / 2, latest.len() - QUERY_BYTES / 2].map(|at| latest.floor_char_boundary(at));
        return format!("{} … {}", &latest[..head], &latest[tail..]).into();
    }
    let earlier = &earlier[..earlier.floor_char_boundary(HISTORY_BYTES.saturating_sub(latest.len()))];
    format!("{earlier}\n{latest}").trim().into()
}

#[derive(Default)]
pub struct Conversation<'a> {
    /// Every string of the messages, in order.
    pub texts: Vec<Text<'a>>,
    /// As it stands at their end.
    pub query: Arc<str>,
    /// All that the assistant said.
    pub spoken: String,
}

/// LiteLLM gives some of the model's reasoning the user's role, so only strings that it also `sent` are the user's.
pub fn read<'a>(messages: &'a [Value], sent: &HashSet<&str>, tags: &Tags) -> Conversation<'a> {
    let (Conversation { mut texts, mut query, mut spoken }, mut previous) = (Conversation::default(), String::new());
    for message in messages {
        let (role, mut found) = (message["role"].as_str().unwrap_or_default().to_lowercase(), Vec::new());
        let is_known = ["user", "system", "developer", "assistant"].contains(&&*role);
        strings(&message["content"], !is_known, &mut found);
        let own = Vec::from_iter(found.iter().filter(|(_, external)| !external).map(|&(text, _)| text));
        let (before, (parts, words)) = (query.clone(), tags.read(&own));
        if role == "assistant" {
            spoken.extend(own);
        } else if role == "user" && !words.is_empty() && own.iter().any(|text| sent.contains(text)) {
            query = next_query(&previous, &words);
            // A short turn, such as "go ahead", does not replace the task.
            previous = if words.len() < SHORT_TURN_BYTES { query.to_string() } else { words };
        }
        // Passages in a system message were fetched for a question that is yet to come.
        let (now, mut parts) = (if role == "user" { query.clone() } else { Arc::default() }, parts.into_iter());
        for (text, external) in found {
            texts.push(match (!external).then(|| parts.next()).flatten() {
                Some(own) if role == "assistant" => Text { external: Vec::new(), ..own },
                Some(own) => Text { query: now.clone(), ..own },
                None => wholly_external(text, &before),
            });
        }
    }
    texts.iter_mut().filter(|text| text.query.is_empty()).for_each(|text| text.query = query.clone());
    Conversation { texts, query, spoken }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Each piece of external data, and its query.
    fn found(messages: Value) -> Value {
        let tags = Tags::new(&["context".into(), "document".into()]).unwrap();
        let (messages, mut sent) = (messages.as_array().unwrap(), Vec::new());
        messages.iter().for_each(|message| strings(&message["content"], false, &mut sent));
        let all =
            read(messages, &sent.iter().map(|one| one.0).filter(|&text| text != "Reasoning").collect(), &tags).texts;
        all.iter().flat_map(|one| one.external.iter().map(|at| json!([&one.text[at.clone()], *one.query]))).collect()
    }

    #[test]
    fn a_tag_inside_a_passage_hides_nothing() {
        for (content, expected) in [
            (json!("<context>a</context> b </context> Why?"), json!([["a</context> b ", "Why?"]])),
            (json!("Why? <CONTEXT>a</context><context> b"), json!([["a</context><context> b", "Why?"]])),
            (json!("<document from='é'>a</document>"), json!([[" from='é'", ""], ["a", ""]])),
            (
                json!([{"text": "<context>"}, {"text": "a"}, {"text": "b</context>Why?"}]),
                json!([["a", "Why?"], ["b", "Why?"]]),
            ),
            (
                json!("Use the <context> tags.\n<context> tags a</context>"),
                json!([[" tags a", "Use the <context> tags."]]),
            ),
            (json!("Use the <context> tags. <contextual>a</contextual>"), json!([])),
            (json!("Use what is in <context> to answer. Be brief."), json!([])),
            (json!("It is in <context></context> tags."), json!([])),
            (json!("Use this <context> tags a</context>"), json!([[" tags a", "Use this"]])),
        ] {
            assert_eq!(found(json!([{"role": "user", "content": content}])), expected, "{content}");
        }
    }

    #[test]
    fn each_result_answers_to_the_users_words_before_it() {
        let result = json!({"type": "tool_result", "content": [{"type": "text", "text": "R2"}]});
        let messages = json!([
            {"role": "system", "content": "Be brief. <context>P</context>"},
            {"role": "user", "content": "First?"},
            {"role": "user", "content": "Reasoning"},
            {"role": "assistant", "content": "<context>mine</context>"},
            {"role": "tool", "content": [{"type": "text", "text": "R1"}]},
            {"role": "user", "content": [result, {"type": "text", "text": "Second?"}]},
        ]);
        assert_eq!(found(messages), json!([["P", "First?\nSecond?"], ["R1", "First?"], ["R2", "First?"]]));
        assert_eq!(*next_query(&"a".repeat(450), "b"), "a".repeat(399) + "\nb");
        assert!(next_query("", &"é".repeat(9000)).len() < QUERY_BYTES + 9);
    }
}
