//! What can go wrong while loading or running a model.

use std::fmt::Display;
use std::path::{Path, PathBuf};

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}: {cause}", path.display())]
    File { path: PathBuf, cause: String },
    #[error(
        "cannot get {file} of {id} from the Hugging Face hub: {cause}\n\
         On a machine with no network, download the model elsewhere with \
         `hf download {id} --revision {revision} --local-dir DIR` and copy DIR here. \
         For the built-in bundle, pass `--model DIR`. For a bundle of your own, move DIR to BUNDLE/backbone. \
         The screen's encoder goes in a folder named encoder, inside that DIR or BUNDLE. \
         For training, give DIR as the backbone's id. \
         A gated model needs HF_TOKEN."
    )]
    Download { id: String, revision: String, file: String, cause: String },
    #[error("device: {0}")]
    Device(String),
    #[error("adapter: {0}")]
    Adapter(String),
    #[error("tokenizer: {0}")]
    Tokenizer(String),
    #[error("invalid model input: {0}")]
    Input(String),
    #[error(transparent)]
    Tensor(#[from] candle_core::Error),
}

impl Error {
    pub(crate) fn file(path: &Path, cause: impl Display) -> Self {
        Self::File { path: path.to_owned(), cause: cause.to_string() }
    }
}

pub(crate) fn read_json<T: serde::de::DeserializeOwned>(path: &Path) -> Result<T> {
    let bytes = std::fs::read(path).map_err(|e| Error::file(path, e))?;
    serde_json::from_slice(&bytes).map_err(|e| Error::file(path, e))
}
