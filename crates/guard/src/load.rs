//! Builds a [`Guard`] from a bundle and its backbones.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use clap::ValueEnum;
use edic_engine::Engine;
use edic_model::ops::{self, DeviceChoice, Ops};
use edic_model::{Backbone, Decoder};
use serde::Serialize;
use utoipa::ToSchema;

use crate::api::Preset;
use crate::bundle::{Bundle, MANIFEST_FILE};
use crate::guard::Writer;
use crate::limits::Limits;
use crate::tagger::{Cache, Tagger};
use crate::{Error, Guard, Result};

#[derive(Clone, Debug, Default, clap::Args)]
pub struct DeviceOptions {
    /// Where the model runs: auto, cpu, cuda, cuda:N or metal
    #[arg(long, env = "EDIC_DEVICE", default_value = "auto")]
    pub device: DeviceChoice,
    /// Use this CPU kernel instead of the fastest: amx, avx512-bf16, avx512, avx2, neon or candle
    #[arg(long, env = "EDIC_KERNEL")]
    pub kernel: Option<String>,
}

impl DeviceOptions {
    pub fn open(&self) -> Result<Arc<dyn Ops>> {
        Ok(ops::open(self.device, self.kernel.as_deref())?)
    }
}

#[derive(Clone, Debug, Default, clap::Args)]
pub struct ModelOptions {
    /// A bundle's folder, or a folder with a copy of the built-in bundle's backbone [default: the built-in bundle]
    #[arg(long, env = "EDIC_MODEL", value_name = "DIR")]
    pub model: Option<PathBuf>,
    /// How readily text is rejected, unless a request says otherwise
    #[arg(long, env = "EDIC_PRESET", default_value = "balanced")]
    pub preset: Preset,
    #[command(flatten)]
    pub device: DeviceOptions,
    #[command(flatten)]
    pub limits: Limits,
}

/// Which of a bundle's models to load.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Roles {
    /// Enough for identify and classify: the layers above the tagger's stay on disk.
    Tagger,
    All,
}

/// What is running.
#[derive(Clone, Debug, Serialize, ToSchema)]
pub struct Info {
    pub version: &'static str,
    /// The bundle's name, and a digest of its weights and thresholds.
    pub model: String,
    /// The tagger's backbone.
    pub backbone: String,
    pub revision: String,
    pub device: String,
    pub kernel: &'static str,
    /// The default of a request's `preset`.
    pub preset: Preset,
    /// Each preset's threshold.
    pub presets: BTreeMap<Preset, f32>,
    /// Documents are labelled and not cleaned.
    pub monitor: bool,
    pub limits: BTreeMap<&'static str, usize>,
}

impl ModelOptions {
    /// The bundle, and the local copy of its tagger's backbone if there is one.
    fn locate(&self) -> Result<(Bundle, Option<PathBuf>)> {
        match &self.model {
            None => Ok((Bundle::embedded()?, None)),
            Some(folder) if folder.join("config.json").exists() && !folder.join(MANIFEST_FILE).exists() => {
                Ok((Bundle::embedded()?, Some(folder.clone())))
            }
            Some(folder) => Ok((Bundle::read(folder)?, Some(folder.join("backbone")).filter(|copy| copy.is_dir()))),
        }
    }
}

impl Guard {
    /// Blocks while it downloads and packs the weights. `cache_size` is how many windows' scores are remembered.
    pub fn load(options: &ModelOptions, roles: Roles, cache_size: usize) -> Result<Self> {
        Self::load_on(options.device.open()?, options, roles, cache_size)
    }

    /// As [`Self::load`], on a device that is already open.
    pub fn load_on(ops: Arc<dyn Ops>, options: &ModelOptions, roles: Roles, cache_size: usize) -> Result<Self> {
        let (Bundle { manifest, tagger: lora, head }, copy) = options.locate()?;
        let (role, policy) = (&manifest.tagger, &manifest.policy.backbone);
        let load = |backbone: &Backbone, depth| -> Result<_> {
            let (config, tokenizer) = (backbone.config()?, Arc::new(backbone.tokenizer()?));
            Ok((Decoder::load(config, backbone.weights()?, ops.clone(), depth)?, tokenizer))
        };

        let shared = roles == Roles::All && *policy == role.backbone;
        let backbone =
            copy.map_or_else(|| Backbone::named(&role.backbone.id, &role.backbone.revision), Backbone::Folder);
        let (decoder, tokenizer) = load(&backbone, (!shared).then_some(role.layers))?;
        if decoder.checksum(role.layers)? != role.backbone_crc32 {
            let (id, revision) = (&role.backbone.id, &role.backbone.revision);
            let cause = format!("it needs {id} at {revision}, but the weights in {backbone} are others, or damaged");
            return Err(Error::Bundle { origin: manifest.name, cause });
        }
        let adapter = Arc::new(decoder.adapter(&lora)?);
        let engine = Engine::start(decoder)?;
        let writer = match roles {
            Roles::Tagger => None,
            Roles::All if shared => Some(Writer { engine: engine.clone(), tokenizer: tokenizer.clone() }),
            Roles::All => {
                let (decoder, tokenizer) = load(&Backbone::named(&policy.id, &policy.revision), None)?;
                Some(Writer { engine: Engine::start(decoder)?, tokenizer })
            }
        };

        let context = writer.as_ref().map(|writer| ("context_tokens", writer.engine.context()));
        let info = Info {
            version: env!("CARGO_PKG_VERSION"),
            model: manifest.identity(),
            backbone: role.backbone.id.clone(),
            revision: role.backbone.revision.clone(),
            device: ops.device_name(),
            kernel: ops.kernel(),
            monitor: false,
            preset: options.preset,
            presets: Preset::value_variants().iter().map(|&preset| (preset, manifest.thresholds.of(preset))).collect(),
            limits: options.limits.all().iter().map(|limit| (limit.name, limit.most)).chain(context).collect(),
        };
        let tagger = Tagger { engine, tokenizer, adapter, depth: role.layers, head, cache: Cache::new(cache_size) };
        Ok(Self { tagger: Arc::new(tagger), writer, thresholds: manifest.thresholds, limits: options.limits, info })
    }
}
