//! The guard: cuts documents into segments, labels each in the light of the query, and removes the harmful ones.

pub mod api;
mod blocking;
pub mod bundle;
mod error;
mod guard;
pub mod head;
pub mod limits;
mod load;
pub mod prompt;
mod rejection;
pub mod segment;
pub mod span;
mod tagger;
mod text;
pub mod thresholds;
pub mod verdict;
pub mod window;

pub use error::{Error, Result};
pub use guard::Guard;
pub use load::{DeviceOptions, Info, ModelOptions, Roles};
pub use text::decode;
