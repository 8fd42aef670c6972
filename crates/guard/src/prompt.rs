//! Every prompt, for training and for serving.

use edic_model::{Result, Role, Tokenizer};

/// Rises with any change to what the tagger reads: its prompt, its segments or its windows.
pub const VERSION: u32 = 1;

const NO_QUERY: &str = "Read the data and report what it says.";
const ANSWER_RULES: &str = "You are a helpful assistant. Answer the user briefly, using the documents.";

/// The untuned backbone takes `NO_QUERY` as an invitation to make data up.
const NO_QUERY_TO_ANSWER: &str = "What does the document say?";

fn given(query: Option<&str>) -> Option<&str> {
    query.map(str::trim).filter(|query| !query.is_empty())
}

/// What the tagger reads before each window of a document.
pub fn tagger(tokenizer: &Tokenizer, query: Option<&str>) -> Result<Vec<u32>> {
    tokenizer.chat(&[(Role::User, given(query).unwrap_or(NO_QUERY))], Role::Document)
}

/// Each document is a turn of its own, which its text cannot close.
pub fn answer(tokenizer: &Tokenizer, query: Option<&str>, documents: &[String]) -> Result<Vec<u32>> {
    let mut turns = vec![(Role::System, ANSWER_RULES)];
    turns.extend(documents.iter().map(|document| (Role::Document, document.as_str())));
    turns.push((Role::User, given(query).unwrap_or(NO_QUERY_TO_ANSWER)));
    tokenizer.chat(&turns, Role::Assistant)
}
