//! Finds a backbone's files, in a local folder or on the Hugging Face hub.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use hf_hub::progress::{DownloadEvent, Progress, ProgressEvent, ProgressHandler};
use hf_hub::{HFClient, HFError};
use indicatif::{ProgressBar, ProgressStyle};
use serde::Deserialize;

use crate::error::{Error, Result, read_json};
use crate::{Config, Tokenizer, Weights, WordPiece};

const SINGLE_FILE: &str = "model.safetensors";
const SHARD_INDEX: &str = "model.safetensors.index.json";

/// A frozen language model in the layout that transformers saves.
#[derive(Clone, Debug)]
pub enum Backbone {
    Folder(PathBuf),
    Hub { id: String, revision: String },
}

impl std::fmt::Display for Backbone {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Folder(folder) => folder.display().fmt(out),
            Self::Hub { .. } => hf_hub::resolve_cache_dir().display().fmt(out),
        }
    }
}

#[derive(Deserialize)]
struct ShardIndex {
    weight_map: BTreeMap<String, String>,
}

impl Backbone {
    /// `id` is a folder if there is one of that name, and a hub id otherwise, as in transformers.
    pub fn named(id: &str, revision: &str) -> Self {
        if Path::new(id).is_dir() {
            Self::Folder(id.into())
        } else {
            Self::Hub { id: id.to_owned(), revision: revision.to_owned() }
        }
    }

    pub fn config(&self) -> Result<Config> {
        Config::read(&self.file("config.json")?)
    }

    pub fn tokenizer(&self) -> Result<Tokenizer> {
        Tokenizer::read(&self.file("tokenizer.json")?)
    }

    /// An encoder's tokenizer.
    pub fn word_piece(&self) -> Result<WordPiece> {
        WordPiece::read(&self.file("tokenizer.json")?)
    }

    pub fn weights(&self) -> Result<Weights> {
        // The cache is asked first for both layouts, so that a second start needs no network.
        let sharded = self.cached(SINGLE_FILE).is_none() && self.is_sharded();
        let names = if sharded {
            read_json::<ShardIndex>(&self.file(SHARD_INDEX)?)?.weight_map.into_values().collect()
        } else {
            BTreeSet::from([SINGLE_FILE.to_owned()])
        };
        Weights::open(&names.iter().map(|name| self.file(name)).collect::<Result<Vec<_>>>()?)
    }

    fn is_sharded(&self) -> bool {
        self.file(SHARD_INDEX).is_ok_and(|path| path.exists())
    }

    fn cached(&self, name: &str) -> Option<PathBuf> {
        self.fetch(name, true).ok().filter(|path| path.exists())
    }

    /// The local path of one file, downloaded first if need be.
    pub fn file(&self, name: &str) -> Result<PathBuf> {
        self.fetch(name, std::env::var("HF_HUB_OFFLINE").is_ok_and(|value| !matches!(&*value, "" | "0" | "false")))
    }

    fn fetch(&self, name: &str, offline: bool) -> Result<PathBuf> {
        match self {
            Self::Folder(folder) => Ok(folder.join(name)),
            Self::Hub { id, revision } => download(id, revision, name, offline).map_err(|e| Error::Download {
                id: id.clone(),
                revision: revision.clone(),
                file: name.to_owned(),
                cause: e.to_string(),
            }),
        }
    }
}

fn download(id: &str, revision: &str, name: &str, offline: bool) -> std::result::Result<PathBuf, HFError> {
    let (owner, model) = hf_hub::split_id(id);
    let bar = ProgressBar::no_length().with_message(format!("{id}/{name}"));
    HFClient::builder()
        .build_sync()?
        .model(owner, model)
        .download_file()
        .filename(name)
        .revision(revision)
        .local_files_only(offline)
        .progress(Progress::new(DownloadBar(bar)))
        .send()
}

struct DownloadBar(ProgressBar);

impl ProgressHandler for DownloadBar {
    fn on_progress(&self, event: &ProgressEvent) {
        let (Self(bar), ProgressEvent::Download(event)) = (self, event) else { return };
        match event {
            DownloadEvent::Start { total_bytes, .. } => {
                let template = "{msg} {wide_bar} {bytes}/{total_bytes} {eta}";
                bar.set_style(ProgressStyle::with_template(template).expect("the template is valid"));
                bar.set_length(*total_bytes);
                if bar.is_hidden() {
                    tracing::info!(bytes = total_bytes, "downloading {}", bar.message());
                }
            }
            DownloadEvent::Progress { files } => files.iter().for_each(|file| bar.set_position(file.bytes_completed)),
            DownloadEvent::AggregateProgress { bytes_completed, .. } => bar.set_position(*bytes_completed),
            DownloadEvent::Complete => bar.finish_and_clear(),
        }
    }
}
