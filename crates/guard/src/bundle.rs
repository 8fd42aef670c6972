//! A bundle: a manifest, and the adapters that it lists with their checksums.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::Path;

use candle_core::DType;
use edic_model::Lora;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::head::Head;
use crate::judge::Calibration;
use crate::thresholds::{Doubt, Thresholds};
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

/// A small encoder that reads everything, and passes on to the tagger what it doubts.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct ScreenRole {
    pub encoder: TaggerRole,
    pub doubt: Doubt,
}

/// A role that runs a whole backbone.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct SpeakerRole {
    pub backbone: BackboneName,
    /// The CRC-32 of the weights that its adapter was trained on. An untrained policy has neither.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub backbone_crc32: Option<u32>,
    /// The judge's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub calibration: Option<Calibration>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Part {
    Policy,
    Judge,
    Ranker,
}

impl Part {
    pub fn name(self) -> &'static str {
        ["policy", "judge", "ranker"][self as usize]
    }
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Manifest {
    format_version: u32,
    prompt_version: u32,
    pub name: String,
    pub thresholds: Thresholds,
    pub tagger: TaggerRole,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub screen: Option<ScreenRole>,
    pub policy: SpeakerRole,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub judge: Option<SpeakerRole>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ranker: Option<SpeakerRole>,
    /// The SHA-256 of every other file of the bundle.
    checksums: BTreeMap<String, String>,
}

impl Manifest {
    /// With a tagger alone: its untrained backbone writes the responses.
    pub fn new(name: String, thresholds: Thresholds, tagger: TaggerRole) -> Self {
        let policy = SpeakerRole { backbone: tagger.backbone.clone(), backbone_crc32: None, calibration: None };
        Self {
            format_version: FORMAT_VERSION,
            prompt_version: prompt::VERSION,
            name,
            thresholds,
            tagger,
            screen: None,
            policy,
            judge: None,
            ranker: None,
            checksums: BTreeMap::new(),
        }
    }

    pub fn speakers(&self) -> impl Iterator<Item = (Part, &SpeakerRole)> {
        let roles = [Some(&self.policy), self.judge.as_ref(), self.ranker.as_ref()];
        [Part::Policy, Part::Judge, Part::Ranker].into_iter().zip(roles).filter_map(|(part, role)| Some((part, role?)))
    }

    /// The name, and a digest of all that decides the labels.
    pub fn identity(&self) -> String {
        format!("{}-{}", self.name, &sha256(&pretty(self))[..8])
    }
}

#[derive(Clone)]
pub struct Bundle {
    pub manifest: Manifest,
    pub tagger: Lora,
    pub head: Head,
    pub screen: Option<(Lora, Head)>,
    pub adapters: BTreeMap<Part, Lora>,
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
        let file = |role: &str, name: &str| {
            let name = format!("{role}/{name}");
            let bytes = read(&name).map_err(|e| failed(origin, &name, e))?;
            if manifest.checksums.get(&name) != Some(&sha256(&bytes)) {
                return Err(failed(origin, &name, "its checksum is not the manifest's, so the file is damaged"));
            }
            Ok(bytes)
        };
        let adapter = |role: &str, BackboneName { id, .. }: &BackboneName| {
            let lora = Lora::parse(&file(role, Lora::CONFIG_FILE)?, &file(role, Lora::WEIGHTS_FILE)?)?;
            match lora.config.base_model_name_or_path.as_ref().filter(|&made_for| made_for != id) {
                Some(other) => Err(failed(origin, role, format!("its adapter was made for {other}, not for {id}"))),
                None => Ok(lora),
            }
        };
        let trained = manifest.speakers().filter(|&(part, role)| part != Part::Policy || role.backbone_crc32.is_some());
        let adapters = trained.map(|(part, role)| Ok((part, adapter(part.name(), &role.backbone)?)));
        let head = |role: &str| Ok::<_, Error>(Head(Lora::parse_tensors(&file(role, Head::FILE)?)?));
        let screen = |role: &ScreenRole| Ok::<_, Error>((adapter("screen", &role.encoder.backbone)?, head("screen")?));
        Ok(Self {
            screen: manifest.screen.as_ref().map(screen).transpose()?,
            adapters: adapters.collect::<Result<_>>()?,
            tagger: adapter("tagger", &manifest.tagger.backbone)?,
            head: head("tagger")?,
            manifest,
        })
    }

    /// The same weights, with the screen passing on what is in `doubt`.
    pub fn doubting(mut self, doubt: Doubt) -> Self {
        self.manifest.screen.iter_mut().for_each(|screen| screen.doubt = doubt);
        self
    }

    pub fn set(&mut self, part: Part, role: SpeakerRole, adapter: Lora) {
        match part {
            Part::Policy => self.manifest.policy = role,
            Part::Judge => self.manifest.judge = Some(role),
            Part::Ranker => self.manifest.ranker = Some(role),
        }
        self.adapters.insert(part, adapter);
    }

    /// Writes the weights in bf16, and the manifest last.
    pub fn write(&self, folder: &Path) -> Result<()> {
        let speakers = self.adapters.iter().map(|(part, lora)| (part.name(), lora, None));
        let screen = self.screen.iter().map(|(lora, head)| ("screen", lora, Some(head)));
        let mut files = Vec::new();
        for (role, lora, head) in speakers.chain(screen).chain([("tagger", &self.tagger, Some(&self.head))]) {
            if let Some(Head(tensors)) = head {
                files.push((format!("{role}/{}", Head::FILE), Lora::serialize_tensors(tensors, DType::BF16)?));
            }
            files.push((format!("{role}/{}", Lora::CONFIG_FILE), pretty(&lora.config)));
            files
                .push((format!("{role}/{}", Lora::WEIGHTS_FILE), Lora::serialize_tensors(&lora.tensors, DType::BF16)?));
        }
        let checksums = files.iter().map(|(name, bytes)| (name.clone(), sha256(bytes))).collect();
        files.push((MANIFEST_FILE.into(), pretty(&Manifest { checksums, ..self.manifest.clone() })));
        files.iter().try_for_each(|(name, bytes)| {
            let path = folder.join(name);
            let written =
                path.parent().map_or(Ok(()), std::fs::create_dir_all).and_then(|()| std::fs::write(path, bytes));
            written.map_err(|e| failed(folder, name, e))
        })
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
    manifest.screen.iter().try_for_each(|screen| screen.doubt.check())?;
    if manifest.speakers().any(|(_, role)| role.calibration.is_some_and(|one| one.temperature <= 0.0)) {
        return Err("a temperature must be above 0".into());
    }
    if manifest.ranker.as_ref().is_some_and(|ranker| ranker.backbone != manifest.policy.backbone) {
        return Err("the ranker reads the policy's tokens, so it needs the policy's backbone".into());
    }
    Ok(manifest)
}
