//! Builds a [`Guard`] from a bundle and its backbones.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use clap::ValueEnum;
use edic_engine::Engine;
use edic_model::ops::{self, DeviceChoice, Ops};
use edic_model::{Backbone, Decoder, Lora, Tokenizer};
use serde::Serialize;
use utoipa::ToSchema;

use crate::api::Preset;
use crate::bundle::{BackboneName, Bundle, MANIFEST_FILE, Part, ScreenRole, TaggerRole};
use crate::cache::Cache;
use crate::head::Head;
use crate::judge::Judge;
use crate::labeller::Labeller;
use crate::limits::Limits;
use crate::speaker::Speaker;
use crate::tagger::Tagger;
use crate::thresholds::Doubt;
use crate::window::Framing;
use crate::{Error, Guard, Result};

#[derive(Clone, Debug, Default, clap::Args)]
pub struct DeviceOptions {
    /// Where the model runs: auto, cpu, cuda, cuda:N or metal
    #[arg(long, env = "EDIC_DEVICE", default_value = "auto")]
    pub device: DeviceChoice,
    /// Use this CPU kernel instead of the fastest: amx, avx512-bf16, avx512 or avx2, each with or without -int8; neon; candle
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
    /// `fast`, a bundle's folder, or a folder with a copy of the built-in bundle's backbone [default: the built-in bundle]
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
    /// The bundle, and the local copies of its tagger's and its screen's backbones if there are any.
    fn locate(&self) -> Result<(Bundle, [Option<PathBuf>; 2])> {
        match &self.model {
            None => Ok((Bundle::embedded()?, [None, None])),
            Some(name) if name.as_os_str() == "fast" => {
                let mut bundle = Bundle::embedded()?.doubting(Doubt::NEVER);
                bundle.manifest.name += "-fast";
                Ok((bundle, [None, None]))
            }
            Some(folder) if folder.join("config.json").exists() && !folder.join(MANIFEST_FILE).exists() => {
                Ok((Bundle::embedded()?, [Some(folder.clone()), present(folder, "encoder")]))
            }
            Some(folder) => Ok((Bundle::read(folder)?, copies(folder))),
        }
    }
}

fn present(folder: &Path, name: &str) -> Option<PathBuf> {
    Some(folder.join(name)).filter(|copy| copy.is_dir())
}

fn copies(bundle: &Path) -> [Option<PathBuf>; 2] {
    ["backbone", "encoder"].map(|name| present(bundle, name))
}

fn source(name: &BackboneName, copy: Option<PathBuf>) -> Backbone {
    copy.map_or_else(|| Backbone::named(&name.id, &name.revision), Backbone::Folder)
}

/// Checks that a backbone's weights are those that an adapter was trained on.
fn check(
    found: u32,
    crc32: u32,
    BackboneName { id, revision }: &BackboneName,
    source: &Backbone,
    origin: &str,
) -> Result<()> {
    let cause = format!("it needs {id} at {revision}, but the weights in {source} are others, or damaged");
    (found == crc32).then_some(()).ok_or(Error::Bundle { origin: origin.into(), cause })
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
    fn new(
        name: &BackboneName,
        copy: Option<PathBuf>,
        ops: Arc<dyn Ops>,
        tagger_layers: Option<usize>,
        writes: bool,
    ) -> Result<Self> {
        let source = source(name, copy);
        let (config, tokenizer) = (source.config()?, Arc::new(source.tokenizer()?));
        let decoder = Arc::new(match tagger_layers {
            // A server that only classifies never needs the rest. On a GPU, a lack of memory should show at the start.
            Some(depth) if writes && ops.device().is_cpu() => {
                Decoder::load_lazily(config, source.weights()?, ops, depth)?
            }
            depth => Decoder::load(config, source.weights()?, ops, depth.filter(|_| !writes))?,
        });
        Ok(Self { name: name.clone(), source, engine: Engine::start(decoder.clone())?, decoder, tokenizer })
    }

    /// Checks that the first `depth` layers are those that `lora` was trained on.
    fn speaker(&self, lora: Option<&Lora>, crc32: Option<u32>, depth: Option<usize>, origin: &str) -> Result<Speaker> {
        let found = self.decoder.checksum(depth.unwrap_or(self.decoder.depth()))?;
        crc32.map_or(Ok(()), |crc32| check(found, crc32, &self.name, &self.source, origin))?;
        let adapter = lora.map(|lora| self.decoder.adapter(lora)).transpose()?.map(Arc::new);
        Ok(Speaker { engine: self.engine.clone(), tokenizer: self.tokenizer.clone(), adapter })
    }
}

/// The screen has its backbone to itself, so its adapter is merged.
fn load_screen(
    (role, source): (&TaggerRole, Backbone),
    (lora, head): (Lora, Head),
    ops: Arc<dyn Ops>,
    cache: Cache,
    origin: &str,
) -> Result<Labeller> {
    let decoder = Decoder::load_merged(source.config()?, &mut source.weights()?, ops, role.layers, Some(&lora))?;
    check(decoder.checksum(role.layers)?, role.backbone_crc32, &role.backbone, &source, origin)?;
    let (engine, framing) = (Engine::start(decoder)?, Framing::Screen(source.word_piece()?.into()));
    Ok(Labeller { name: "screen", engine, framing, adapter: None, depth: role.layers, head, cache })
}

impl Guard {
    /// Blocks while it downloads and packs the weights. `cache_size` is how many windows' scores are remembered.
    pub fn load(options: &ModelOptions, roles: Roles, cache_size: usize) -> Result<Self> {
        Self::load_on(options.device.open()?, options, roles, cache_size)
    }

    /// As [`Self::load`], on a device that is already open.
    pub fn load_on(ops: Arc<dyn Ops>, options: &ModelOptions, roles: Roles, cache_size: usize) -> Result<Self> {
        let (bundle, copies) = options.locate()?;
        Self::of_bundle(bundle, copies, ops, options, roles, cache_size)
    }

    /// A guard that only labels, with a bundle that is in memory and any backbones that its `folder` has.
    pub fn labelling(bundle: Bundle, folder: &Path, ops: Arc<dyn Ops>) -> Result<Self> {
        Self::of_bundle(bundle, copies(folder), ops, &ModelOptions::default(), Roles::Tagger, 0)
    }

    fn of_bundle(
        Bundle { manifest, tagger: lora, head, screen, adapters }: Bundle,
        [copy, encoder_copy]: [Option<PathBuf>; 2],
        ops: Arc<dyn Ops>,
        options: &ModelOptions,
        roles: Roles,
        cache_size: usize,
    ) -> Result<Self> {
        let (role, wanted) = (&manifest.tagger, || manifest.speakers().filter(|_| roles == Roles::All));
        let mut loaded = Vec::<Loaded>::new();
        let mut speaker = |name: &BackboneName, lora, crc32, layers| {
            let index = loaded.iter().take_while(|one| one.name != *name).count();
            if index == loaded.len() {
                let (copy, depth) =
                    if *name == role.backbone { (copy.clone(), Some(role.layers)) } else { (None, None) };
                let writes = wanted().any(|(_, other)| other.backbone == *name);
                loaded.push(Loaded::new(name, copy, ops.clone(), depth, writes)?);
            }
            loaded[index].speaker(lora, crc32, layers, &manifest.name)
        };
        let tagger = || -> Result<Labeller> {
            let Speaker { engine, tokenizer, adapter } =
                speaker(&role.backbone, Some(&lora), Some(role.backbone_crc32), Some(role.layers))?;
            let (framing, cache) = (Framing::Tagger(tokenizer), Cache::new(cache_size));
            Ok(Labeller { name: "tagger", engine, framing, adapter, depth: role.layers, head, cache })
        };
        let tagger = match manifest.screen.as_ref().filter(|role| role.doubt != Doubt::ALWAYS).zip(screen) {
            None => Tagger { first: tagger()?, second: None },
            Some((&ScreenRole { ref encoder, doubt }, weights)) => {
                let second = (doubt != Doubt::NEVER).then(tagger).transpose()?.map(|tagger| (tagger, doubt));
                let encoder = (encoder, source(&encoder.backbone, encoder_copy));
                Tagger {
                    first: load_screen(encoder, weights, ops.clone(), Cache::new(cache_size), &manifest.name)?,
                    second,
                }
            }
        };
        let speakers = wanted()
            .map(|(part, role)| Ok((part, speaker(&role.backbone, adapters.get(&part), role.backbone_crc32, None)?)));
        let mut speakers = speakers.collect::<Result<BTreeMap<_, _>>>()?;

        let trained = speakers.iter().filter(|(_, speaker)| speaker.adapter.is_some()).map(|(part, _)| part.name());
        let second = tagger.second.iter().map(|(second, _)| second.name);
        let trained: Vec<_> = [tagger.first.name].into_iter().chain(second).chain(trained).collect();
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
        let (tagger, thresholds, limits) = (Arc::new(tagger), manifest.thresholds, options.limits);
        Ok(Self { tagger, policy, judge, ranker, responder: None, thresholds, limits, info })
    }
}
