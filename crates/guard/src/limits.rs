//! The most that one request may hold. Past a limit it is refused: nothing is ever cut short.

use crate::{Error, Result};

#[derive(Clone, Copy, Debug)]
pub struct Limit {
    pub name: &'static str,
    pub most: usize,
}

impl Limit {
    pub fn check(self, actual: usize) -> Result<()> {
        if actual > self.most {
            return Err(Error::Invalid(format!("{} is {actual}, and the limit is {}", self.name, self.most)));
        }
        Ok(())
    }
}

/// Each limit is a field, a flag, a variable, and a name in errors and in `/v1/info`.
macro_rules! limits {
    ($(#[doc = $help:literal] $name:ident, $flag:literal, $variable:literal = $default:expr;)*) => {
        #[derive(Clone, Copy, Debug, clap::Args)]
        pub struct Limits {
            $(#[doc = $help]
            #[arg(id = $flag, long = $flag, env = $variable, value_name = "N", default_value_t = $default)]
            #[arg(help_heading = "Limits")]
            pub $name: usize,)*
        }

        impl Default for Limits {
            fn default() -> Self {
                Self { $($name: $default),* }
            }
        }

        impl Limits {
            $(pub fn $name(&self) -> Limit {
                Limit { name: stringify!($name), most: self.$name }
            })*

            pub fn all(&self) -> Vec<Limit> {
                vec![$(self.$name()),*]
            }
        }
    };
}

limits! {
    /// Documents in a request
    documents, "max-documents", "EDIC_MAX_DOCUMENTS" = 4096;
    /// The query and the documents together, in UTF-8
    text_bytes, "max-text-bytes", "EDIC_MAX_TEXT_BYTES" = 4 << 20;
    /// Tokens in the query, with the template around it
    query_tokens, "max-query-tokens", "EDIC_MAX_QUERY_TOKENS" = 4096;
    /// Tokens that the screen or the tagger reads, counting the query once for each window
    input_tokens, "max-input-tokens", "EDIC_MAX_INPUT_TOKENS" = 4_000_000;
    /// Values inside values, as JSON in a JSON string is. Brackets may nest to any depth
    nesting, "max-nesting", "EDIC_MAX_NESTING" = 32;
    /// Rounds of decoding, as base64 of base64 takes two
    decoding_depth, "max-decoding-depth", "EDIC_MAX_DECODING_DEPTH" = 12;
    /// A request's `max_tokens`
    max_tokens, "max-tokens", "EDIC_MAX_TOKENS" = 4096;
    /// A request's `candidates`
    candidates, "max-candidates", "EDIC_MAX_CANDIDATES" = 16;
    /// Beneficial and harmful instructions that `act` has the judge check
    judged_instructions, "max-judged-instructions", "EDIC_MAX_JUDGED_INSTRUCTIONS" = 256;
}
