//! The decoder that edic serves and trains: one implementation, driven by `config.json`, for every device.

mod adapter;
mod backbone;
mod config;
mod decoder;
mod error;
mod layer;
mod lora;
pub mod ops;
mod rotary;
mod tokenizer;
mod transcript;
mod weights;

pub use adapter::Adapter;
pub use backbone::Backbone;
pub use config::Config;
pub use decoder::{Decoder, KvCache, Recording, Sequence, Tape};
pub use error::{Error, Result};
pub use lora::{Lora, LoraConfig, Target, Tensors};
pub use tokenizer::{Role, Tokenized, Tokenizer};
pub use transcript::{Among, Choice, Transcript};
pub use weights::Weights;
