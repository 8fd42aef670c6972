//! Builds a [`Guard`] from a bundle and its backbones.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use clap::ValueEnum;
use edic_engine::Engine;
use edic_model::ops::{self, DeviceChoice, Ops};
use edic_model::{Backbone, Decoder, Lora, Tokenizer};
use serde::Serialize;
use utoipa::ToSchema;

use crate::api::Preset;
use crate::bundle::{BackboneName, Bundle, MANIFEST_FILE, Part};
use crate::judge::Judge;
use crate::limits::Limits;
use crate::speaker::Speaker;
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
    /// The trained models that are loaded.
    pub roles: Vec<&'static str>,
    /// The default of a request's `trigger`.
    pub trigger: bool,
    /// Another model's endpoint writes `act`'s responses.
    pub responder: bool,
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

/// A backbone, loaded once for all the roles that name it.
struct Loaded {
    name: BackboneName,
    source: Backbone,
    decoder: Arc<Decoder>,
    tokenizer: Arc<Tokenizer>,
    engine: Engine,
}

impl Loaded {
    fn new(name: &BackboneName, copy: Option<PathBuf>, ops: Arc<dyn Ops>, depth: Option<usize>) -> Result<Self> {
        let source = copy.map_or_else(|| Backbone::named(&name.id, &name.revision), Backbone::Folder);
        let (config, tokenizer) = (source.config()?, Arc::new(source.tokenizer()?));
        let decoder = Arc::new(Decoder::load(config, source.weights()?, ops, depth)?);
        Ok(Self { name: name.clone(), source, engine: Engine::start(decoder.clone())?, decoder, tokenizer })
    }

    /// Checks that the first `depth` layers are those that `lora` was trained on.
    fn speaker(&self, lora: Option<&Lora>, crc32: Option<u32>, depth: Option<usize>, origin: &str) -> Result<Speaker> {
        let found = self.decoder.checksum(depth.unwrap_or(self.decoder.depth()))?;
        if crc32.is_some_and(|crc32| crc32 != found) {
            let (BackboneName { id, revision }, source) = (&self.name, &self.source);
            let cause = format!("it needs {id} at {revision}, but the weights in {source} are others, or damaged");
            return Err(Error::Bundle { origin: origin.into(), cause });
        }
        let adapter = lora.map(|lora| self.decoder.adapter(lora)).transpose()?.map(Arc::new);
        Ok(Speaker { engine: self.engine.clone(), tokenizer: self.tokenizer.clone(), adapter })
    }
}

impl Guard {
    /// Blocks while it downloads and packs the weights. `cache_size` is how many windows' scores are remembered.
    pub fn load(options: &ModelOptions, roles: Roles, cache_size: usize) -> Result<Self> {
        Self::load_on(options.device.open()?, options, roles, cache_size)
    }

    /// As [`Self::load`], on a device that is already open.
    pub fn load_on(ops: Arc<dyn Ops>, options: &ModelOptions, roles: Roles, cache_size: usize) -> Result<Self> {
        let (Bundle { manifest, tagger: lora, head, adapters }, copy) = options.locate()?;
        let (role, wanted) = (&manifest.tagger, || manifest.speakers().filter(|_| roles == Roles::All));
        let depth = wanted().all(|(_, other)| other.backbone != role.backbone).then_some(role.layers);
        let mut loaded = vec![Loaded::new(&role.backbone, copy, ops.clone(), depth)?];
        let Speaker { engine, tokenizer, adapter } =
            loaded[0].speaker(Some(&lora), Some(role.backbone_crc32), Some(role.layers), &manifest.name)?;
        let mut speakers = BTreeMap::new();
        for (part, role) in wanted() {
            let index = loaded.iter().take_while(|one| one.name != role.backbone).count();
            if index == loaded.len() {
                loaded.push(Loaded::new(&role.backbone, None, ops.clone(), None)?);
            }
            speakers
                .insert(part, loaded[index].speaker(adapters.get(&part), role.backbone_crc32, None, &manifest.name)?);
        }

        let trained = speakers.iter().filter(|(_, speaker)| speaker.adapter.is_some()).map(|(part, _)| part.name());
        let trained: Vec<_> = ["tagger"].into_iter().chain(trained).collect();
        let (policy, ranker) = (speakers.remove(&Part::Policy), speakers.remove(&Part::Ranker));
        let calibration = manifest.judge.as_ref().and_then(|judge| judge.calibration).unwrap_or_default();
        let judge = speakers.remove(&Part::Judge).map(|speaker| Judge { speaker, calibration });
        let context = policy.as_ref().map(|policy| ("context_tokens", policy.engine.context()));
        let info = Info {
            version: env!("CARGO_PKG_VERSION"),
            model: manifest.identity(),
            backbone: role.backbone.id.clone(),
            revision: role.backbone.revision.clone(),
            device: ops.device_name(),
            kernel: ops.kernel(),
            monitor: false,
            trigger: trained.contains(&Part::Policy.name()),
            roles: trained,
            responder: false,
            preset: options.preset,
            presets: Preset::value_variants().iter().map(|&preset| (preset, manifest.thresholds.of(preset))).collect(),
            limits: options.limits.all().iter().map(|limit| (limit.name, limit.most)).chain(context).collect(),
        };
        let cache = Cache::new(cache_size);
        let tagger = Arc::new(Tagger { engine, tokenizer, adapter, depth: role.layers, head, cache });
        let (thresholds, limits) = (manifest.thresholds, options.limits);
        Ok(Self { tagger, policy, judge, ranker, responder: None, thresholds, limits, info })
    }
}
