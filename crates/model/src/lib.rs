//! The decoder that edic serves and trains: one implementation, driven by `config.json`, for every device.

mod adapter;
mod backbone;
mod config;
mod decoder;
mod embedding;
mod error;
mod layer;
mod lora;
mod norm;
pub mod ops;
mod rotary;
mod tape;
mod tokenizer;
mod transcript;
mod weights;
mod wordpiece;

pub use adapter::Adapter;
pub use backbone::Backbone;
pub use config::Config;
pub use decoder::{Decoder, KvCache, Sequence};
pub use error::{Error, Result};
pub use lora::{Lora, LoraConfig, Target, Tensors};
pub use tape::{Recording, Tape};
pub use tokenizer::{Role, Tokenized, Tokenizer};
pub use transcript::{Among, Choice, Transcript};
pub use weights::Weights;
pub use wordpiece::WordPiece;
