//! A bundle: a manifest, and the adapters that it lists with their checksums.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::Path;

use candle_core::DType;
use edic_model::Lora;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::head::Head;
use crate::thresholds::Thresholds;
use crate::{Error, Result, prompt};

pub const MANIFEST_FILE: &str = "manifest.json";
const FORMAT_VERSION: u32 = 1;

static DEFAULT: include_dir::Dir = include_dir::include_dir!("$CARGO_MANIFEST_DIR/../../models");

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct BackboneName {
    /// An id on the Hugging Face hub, or a folder.
    pub id: String,
    pub revision: String,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct TaggerRole {
    pub backbone: BackboneName,
    /// How many of the backbone's layers the tagger runs.
    pub layers: usize,
    /// The CRC-32 of the backbone weights that the tagger was trained on.
    pub backbone_crc32: u32,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct PolicyRole {
    pub backbone: BackboneName,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Manifest {
    format_version: u32,
    prompt_version: u32,
    pub name: String,
    pub thresholds: Thresholds,
    pub tagger: TaggerRole,
    pub policy: PolicyRole,
    /// The SHA-256 of every other file of the bundle.
    checksums: BTreeMap<String, String>,
}

impl Manifest {
    pub fn new(name: String, thresholds: Thresholds, tagger: TaggerRole, policy: PolicyRole) -> Self {
        let checksums = BTreeMap::new();
        Self {
            format_version: FORMAT_VERSION,
            prompt_version: prompt::VERSION,
            name,
            thresholds,
            tagger,
            policy,
            checksums,
        }
    }

    /// The name, and a digest of all that decides the labels.
    pub fn identity(&self) -> String {
        format!("{}-{}", self.name, &sha256(&pretty(self))[..8])
    }
}

pub struct Bundle {
    pub manifest: Manifest,
    pub tagger: Lora,
    pub head: Head,
}

fn tagger_files() -> [String; 3] {
    [Lora::CONFIG_FILE, Lora::WEIGHTS_FILE, Head::FILE].map(|name| format!("tagger/{name}"))
}

pub fn sha256(bytes: &[u8]) -> String {
    hex::encode(Sha256::digest(bytes))
}

fn failed(origin: &Path, file: &str, cause: impl Display) -> Error {
    Error::Bundle { origin: origin.display().to_string(), cause: format!("{file}: {cause}") }
}

impl Bundle {
    /// The bundle that is built into the program.
    pub fn embedded() -> Result<Self> {
        let read = |name: &str| Ok(DEFAULT.get_file(name).ok_or(std::io::ErrorKind::NotFound)?.contents().to_vec());
        Self::parse(Path::new("(built in)"), read)
    }

    pub fn read(folder: &Path) -> Result<Self> {
        Self::parse(folder, |name| std::fs::read(folder.join(name)))
    }

    fn parse(origin: &Path, read: impl Fn(&str) -> std::io::Result<Vec<u8>>) -> Result<Self> {
        let manifest = read(MANIFEST_FILE).map_err(|e| e.to_string()).and_then(|bytes| parse_manifest(&bytes));
        let manifest = manifest.map_err(|cause| failed(origin, MANIFEST_FILE, cause))?;
        let [config, weights, head] = tagger_files().map(|name| {
            let bytes = read(&name).map_err(|e| failed(origin, &name, e))?;
            if manifest.checksums.get(&name) != Some(&sha256(&bytes)) {
                return Err(failed(origin, &name, "its checksum is not the manifest's, so the file is damaged"));
            }
            Ok(bytes)
        });
        Ok(Self { tagger: Lora::parse(&config?, &weights?)?, head: Head(Lora::parse_tensors(&head?)?), manifest })
    }

    /// Writes the weights in bf16, and the manifest last.
    pub fn write(mut self, folder: &Path) -> Result<()> {
        let write = |name: &str, bytes: &[u8]| {
            let written =
                std::fs::create_dir_all(folder.join("tagger")).and_then(|()| std::fs::write(folder.join(name), bytes));
            written.map_err(|e| failed(folder, name, e))
        };
        let contents = [
            pretty(&self.tagger.config),
            Lora::serialize_tensors(&self.tagger.tensors, DType::BF16)?,
            Lora::serialize_tensors(&self.head.0, DType::BF16)?,
        ];
        for (name, bytes) in tagger_files().into_iter().zip(contents) {
            write(&name, &bytes)?;
            self.manifest.checksums.insert(name, sha256(&bytes));
        }
        write(MANIFEST_FILE, &pretty(&self.manifest))
    }
}

fn pretty(value: &impl Serialize) -> Vec<u8> {
    (serde_json::to_string_pretty(value).expect("plain data serializes") + "\n").into_bytes()
}

fn parse_manifest(bytes: &[u8]) -> std::result::Result<Manifest, String> {
    // The versions come first, because another version's other fields may differ.
    let json: serde_json::Value = serde_json::from_slice(bytes).map_err(|e| e.to_string())?;
    for (field, known) in [("format_version", FORMAT_VERSION), ("prompt_version", prompt::VERSION)] {
        if json[field] != known {
            return Err(format!("{field} is {}, and this release of edic reads {known}", json[field]));
        }
    }
    let manifest: Manifest = serde_json::from_value(json).map_err(|e| e.to_string())?;
    manifest.thresholds.check()?;
    Ok(manifest)
}
