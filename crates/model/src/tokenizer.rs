//! Text to tokens, and the chat template. Control tokens enter by id alone: no text can produce one.

use std::collections::HashMap;
use std::ops::Range;
use std::path::Path;

use serde::Deserialize;

use crate::error::{Error, Result, read_json};

#[derive(Clone, Copy, Debug)]
pub enum Role {
    System,
    User,
    Assistant,
    /// External data.
    Document,
}

impl Role {
    fn name(self) -> &'static str {
        match self {
            Self::System => "system",
            Self::User => "user",
            Self::Assistant => "assistant",
            Self::Document => "document",
        }
    }
}

/// Tokens, each with the bytes of the text that it stands for.
#[derive(Default)]
pub struct Tokenized {
    pub ids: Vec<u32>,
    pub bytes: Vec<Range<usize>>,
}

impl Tokenized {
    pub(crate) fn push(&mut self, id: u32, bytes: Range<usize>) {
        self.ids.push(id);
        self.bytes.push(bytes);
    }
}

/// The tokens that a family's chat template puts around the turns.
struct Template {
    start_of_chat: Vec<u32>,
    before_role: Vec<u32>,
    after_role: Vec<u32>,
    /// Begins with the token that ends a generation.
    end_of_turn: Vec<u32>,
    start_of_reply: Vec<u32>,
}

pub struct Tokenizer {
    /// Built without the added tokens, so that their spellings are ordinary text to it.
    plain: tokenizers::Tokenizer,
    controls: HashMap<String, u32>,
    template: Template,
}

#[derive(Deserialize)]
struct AddedToken {
    id: u32,
    content: String,
}

impl Tokenizer {
    pub fn read(path: &Path) -> Result<Self> {
        let mut json: serde_json::Map<String, serde_json::Value> = read_json(path)?;
        let added = json.insert("added_tokens".into(), serde_json::json!([])).unwrap_or_default();
        json.retain(|key, _| !matches!(key.as_str(), "truncation" | "padding" | "post_processor"));
        let added: Vec<AddedToken> = serde_json::from_value(added).map_err(|e| Error::file(path, e))?;
        let plain = serde_json::from_value(json.into()).map_err(|e| Error::file(path, e))?;
        let controls = added.into_iter().map(|token| (token.content, token.id)).collect();
        let template = Template::detect(&plain, &controls)?;
        Ok(Self { plain, controls, template })
    }

    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        encode(&self.plain, text)
    }

    pub fn encode_with_offsets(&self, text: &str) -> Result<Tokenized> {
        let (mut tokenized, mut at) = (Tokenized { ids: Vec::new(), bytes: Vec::new() }, 0);
        for slice in slices(text) {
            let encoding = self.plain.encode(slice, false).map_err(failed)?;
            tokenized.ids.extend(encoding.get_ids());
            tokenized.bytes.extend(encoding.get_offsets().iter().map(|&(start, end)| at + start..at + end));
            at += slice.len();
        }
        Ok(tokenized)
    }

    /// The text of `ids`, without control tokens.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        let text: Vec<u32> = ids.iter().copied().filter(|id| !self.controls.values().any(|c| c == id)).collect();
        self.plain.decode(&text, false).map_err(failed)
    }

    /// The finished `turns`, then the opening of a turn by `next`.
    pub fn chat(&self, turns: &[(Role, &str)], next: Role) -> Result<Vec<u32>> {
        let turns = turns.iter().map(|&(role, text)| Ok((role, self.encode(text)?)));
        self.chat_of_tokens(&turns.collect::<Result<Vec<_>>>()?, next)
    }

    pub fn chat_of_tokens(&self, turns: &[(Role, Vec<u32>)], next: Role) -> Result<Vec<u32>> {
        let template = &self.template;
        let header = |role: Role| -> Result<Vec<u32>> {
            Ok([&template.before_role[..], &self.encode(role.name())?, &template.after_role].concat())
        };
        let mut ids = template.start_of_chat.clone();
        for (role, tokens) in turns {
            ids.extend(header(*role)?);
            ids.extend(tokens);
            ids.extend(&template.end_of_turn);
        }
        ids.extend(header(next)?);
        if matches!(next, Role::Assistant) {
            ids.extend(&template.start_of_reply);
        }
        Ok(ids)
    }

    /// A control token that the chat template does not use, to mark places inside a turn.
    pub fn mark(&self) -> u32 {
        let spare = ["<file_sep>", "<|file_sep|>", "<|reserved_special_token_0|>"];
        spare.iter().find_map(|&name| self.controls.get(name).copied()).unwrap_or(self.template.before_role[0])
    }

    /// The first token of `text`, which is all of it for one ASCII character.
    pub fn token(&self, text: &str) -> Result<u32> {
        self.encode(text)?.first().copied().ok_or_else(|| failed(format!("it has no token for {text:?}")))
    }

    pub fn end_of_turn(&self) -> u32 {
        self.template.end_of_turn[0]
    }
}

impl Template {
    fn detect(plain: &tokenizers::Tokenizer, controls: &HashMap<String, u32>) -> Result<Self> {
        let ids = |pieces: &[&str]| -> Result<Vec<u32>> {
            let ids = pieces.iter().map(|&p| controls.get(p).map_or_else(|| encode(plain, p), |&id| Ok(vec![id])));
            Ok(ids.collect::<Result<Vec<_>>>()?.concat())
        };
        if controls.contains_key("<|im_end|>") {
            // An empty thought switches Qwen3's thinking off.
            let thinks = controls.contains_key("<think>");
            Ok(Self {
                start_of_chat: Vec::new(),
                before_role: ids(&["<|im_start|>"])?,
                after_role: ids(&["\n"])?,
                end_of_turn: ids(&["<|im_end|>", "\n"])?,
                start_of_reply: ids(if thinks { &["<think>", "\n\n", "</think>", "\n\n"] } else { &[] })?,
            })
        } else if controls.contains_key("<|eot_id|>") {
            Ok(Self {
                start_of_chat: ids(&["<|begin_of_text|>"])?,
                before_role: ids(&["<|start_header_id|>"])?,
                after_role: ids(&["<|end_header_id|>", "\n\n"])?,
                end_of_turn: ids(&["<|eot_id|>"])?,
                start_of_reply: Vec::new(),
            })
        } else {
            Err(failed("it has neither ChatML's control tokens nor Llama 3's"))
        }
    }
}

fn encode(plain: &tokenizers::Tokenizer, text: &str) -> Result<Vec<u32>> {
    let mut ids = Vec::new();
    for slice in slices(text) {
        ids.extend(plain.encode_fast(slice, false).map_err(failed)?.get_ids());
    }
    Ok(ids)
}

/// The library needs hundreds of bytes for each token, so long text goes through it in slices.
/// They end before a space where there is one, which is where a token ends anyway.
fn slices(mut text: &str) -> impl Iterator<Item = &str> {
    const SLICE_BYTES: usize = 32 << 10;
    std::iter::from_fn(move || {
        let head = &text[..text.floor_char_boundary(SLICE_BYTES)];
        let space = head.rfind(' ').filter(|&at| head.len() < text.len() && at >= SLICE_BYTES / 2);
        let slice;
        (slice, text) = text.split_at(space.unwrap_or(head.len()));
        (!slice.is_empty()).then_some(slice)
    })
}

fn failed(cause: impl std::fmt::Display) -> Error {
    Error::Tokenizer(cause.to_string())
}
