//! The most that one request may hold. Past a limit it is refused: nothing is ever cut short.

use crate::{Error, Result};

#[derive(Clone, Copy)]
pub struct Limit {
    pub name: &'static str,
    pub most: usize,
}

pub const DOCUMENTS: Limit = Limit { name: "documents", most: 4096 };
/// The query and the documents together, in UTF-8.
pub const TEXT_BYTES: Limit = Limit { name: "text_bytes", most: 4 << 20 };
pub const QUERY_TOKENS: Limit = Limit { name: "query_tokens", most: 4096 };
/// What the tagger reads, counting the query once for each window.
pub const INPUT_TOKENS: Limit = Limit { name: "input_tokens", most: 4_000_000 };
pub const MAX_TOKENS: Limit = Limit { name: "max_tokens", most: 4096 };

pub const ALL: [Limit; 5] = [DOCUMENTS, TEXT_BYTES, QUERY_TOKENS, INPUT_TOKENS, MAX_TOKENS];

impl Limit {
    pub fn check(self, actual: usize) -> Result<()> {
        if actual > self.most {
            return Err(Error::Invalid(format!("{} is {actual}, and the limit is {}", self.name, self.most)));
        }
        Ok(())
    }
}
