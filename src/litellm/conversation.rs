//! Finds the external data in a chat, and the query that each piece answers to.

use std::ops::Range;

use regex::Regex;
use serde_json::Value;

/// Earlier turns join the query up to this length. The latest is cut in the middle at the second.
const HISTORY_BYTES: usize = 400;
const QUERY_BYTES: usize = 2000;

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
    pub query: String,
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
        let is_mention = |tag: Range<usize>| {
            let before = &text[text.floor_char_boundary(tag.start.saturating_sub(8))..tag.start];
            self.mention[0].is_match(before) && self.mention[1].is_match(&text[tag.end..])
        };
        let mut openings = self.opening.captures_iter(text).filter(|tag| !is_mention(tag.get_match().range()));
        let first = openings.next()?;
        let (tag, attributes) = (first.get_match().range(), first.get(1).map_or(0..0, |found| found.range()));
        let last_opened = openings.last().map_or(tag.end, |last| last.get_match().end());
        let closing = self.closing.find_iter(&text[last_opened..]).last();
        let [start, end] = closing.map_or([text.len(); 2], |one| [one.start(), one.end()].map(|at| last_opened + at));
        Some((tag.start..end, [attributes, tag.end..start]))
    }

    /// The external ranges of each of a message's parts, and the message's own words.
    pub fn read<'a>(&self, parts: &[&'a str]) -> (Vec<Text<'a>>, String) {
        let (mut whole, mut start) = (parts.join("\n"), 0);
        let (block, data) = self.block(&whole).unwrap_or_default();
        let texts = parts.iter().map(|&text| {
            let at = std::mem::replace(&mut start, 0);
            start = at + text.len() + 1;
            let within =
                |range: &Range<usize>| [range.start, range.end].map(|edge| edge.saturating_sub(at).min(text.len()));
            let external = data.iter().map(within).filter(|[start, end]| start < end).map(|[start, end]| start..end);
            Text { text, external: external.collect(), query: String::new() }
        });
        let texts = texts.collect();
        whole.replace_range(block, "");
        (texts, whole.trim().to_owned())
    }
}

pub fn wholly_external<'a>(text: &'a str, query: &str) -> Text<'a> {
    Text { text, external: std::iter::once(0..text.len()).collect(), query: query.into() }
}

/// Gathers the strings of `content`, each with whether it is a tool's result or an attached document.
fn strings<'a>(content: &'a Value, external: bool, found: &mut Vec<(&'a str, bool)>) {
    match content {
        Value::String(text) => found.push((text, external)),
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

/// The latest of the user's turns, after as many earlier ones as fit.
fn query(turns: &[String]) -> String {
    let Some((latest, earlier)) = turns.split_last() else { return String::new() };
    if latest.len() > QUERY_BYTES {
        let [head, tail] = [QUERY_BYTES / 2, latest.len() - QUERY_BYTES / 2].map(|at| latest.floor_char_boundary(at));
        return format!("{} … {}", &latest[..head], &latest[tail..]);
    }
    let lengths = earlier.iter().rev().scan(latest.len(), |total, turn| {
        *total += turn.len() + 1;
        Some(*total)
    });
    turns[earlier.len() - lengths.take_while(|&total| total <= HISTORY_BYTES).count()..].join("\n")
}

/// Every string of the messages, in order, and the query at their end.
pub fn texts<'a>(messages: &'a [Value], tags: &Tags) -> (Vec<Text<'a>>, String) {
    let (mut all, mut turns) = (Vec::<Text>::new(), Vec::new());
    for message in messages {
        let (role, mut found) = (message["role"].as_str().unwrap_or_default().to_lowercase(), Vec::new());
        let is_known = ["user", "system", "developer", "assistant"].contains(&&*role);
        strings(&message["content"], !is_known, &mut found);
        let (before, own) = (query(&turns), found.iter().filter(|(_, external)| !external).map(|&(text, _)| text));
        let (texts, words) = tags.read(&Vec::from_iter(own));
        turns.extend((role == "user" && !words.is_empty()).then_some(words));
        // Passages in a system message were fetched for a question that is yet to come.
        let (now, mut texts) = (if role == "user" { query(&turns) } else { String::new() }, texts.into_iter());
        for (text, external) in found {
            all.push(match (!external).then(|| texts.next()).flatten() {
                Some(own) if role == "assistant" => Text { external: Vec::new(), ..own },
                Some(own) => Text { query: now.clone(), ..own },
                None => wholly_external(text, &before),
            });
        }
    }
    let last = query(&turns);
    all.iter_mut().filter(|text| text.query.is_empty()).for_each(|text| text.query.clone_from(&last));
    (all, last)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Each piece of external data, and its query.
    fn found(messages: Value) -> Value {
        let tags = Tags::new(&["context".into(), "document".into()]).unwrap();
        let all = texts(messages.as_array().unwrap(), &tags).0;
        all.iter().flat_map(|one| one.external.iter().map(|at| json!([&one.text[at.clone()], one.query]))).collect()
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
            {"role": "assistant", "content": "<context>mine</context>"},
            {"role": "tool", "content": [{"type": "text", "text": "R1"}]},
            {"role": "user", "content": [result, {"type": "text", "text": "Second?"}]},
        ]);
        assert_eq!(found(messages), json!([["P", "First?\nSecond?"], ["R1", "First?"], ["R2", "First?"]]));
        assert_eq!(query(&["a".repeat(400), "b".into()]), "b");
        assert!(query(&["é".repeat(9000)]).len() < QUERY_BYTES + 9);
    }
}
