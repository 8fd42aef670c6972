//! `edic-train tagger` and `screen`: train an adapter and a head by cross-entropy on each segment's label.

pub mod calibrate;
mod doubt;
pub mod example;
pub mod trainee;

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use edic_guard::DeviceOptions;
use edic_guard::bundle::{BackboneName, Bundle, Manifest, ScreenRole, TaggerRole};
use edic_guard::head::Head;
use edic_guard::thresholds::Doubt;
use edic_guard::window::Framing;
use edic_model::{Backbone, Decoder, Lora, LoraConfig};
use rand::SeedableRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand_chacha::ChaCha8Rng;

use crate::recipe::{Recipe, Tagger};
use crate::stage::{Stage, batches, figures, mean};
use example::read_examples;
use trainee::Trainee;

/// A window with this loss had a wrong label, or several doubtful ones.
const HARD_LOSS: f32 = 1.0;

#[derive(clap::Args)]
pub struct Args {
    recipe: PathBuf,
    /// A case file, or a folder of them. Cases of the validation and test splits are left out
    #[arg(long, env = "EDIC_CASES", value_name = "PATH")]
    cases: PathBuf,
    /// Start from this bundle's weights instead of from nothing, and keep its other roles
    #[arg(long, env = "EDIC_FROM", value_name = "DIR")]
    from: Option<PathBuf>,
    /// Earlier cases. Each epoch mixes in a fresh sample of them, so that tuning forgets little
    #[arg(long, env = "EDIC_REPLAY", value_name = "PATH")]
    replay: Option<PathBuf>,
    /// Where the checkpoint and the bundle go
    #[arg(long, env = "EDIC_OUT", value_name = "DIR")]
    out: PathBuf,
    /// Stop after this many steps, leaving a checkpoint and the bundle so far
    #[arg(long, env = "EDIC_STOP_AFTER", value_name = "STEPS")]
    stop_after: Option<usize>,
    #[command(flatten)]
    device: DeviceOptions,
}

pub struct Job<'a> {
    pub cases: &'a Path,
    pub replay: Option<&'a Path>,
    pub out: &'a Path,
    pub stop_after: Option<usize>,
}

pub fn run(args: &Args, train: fn(&Recipe, Option<Bundle>, &Job, &DeviceOptions) -> Result<Bundle>) -> Result<()> {
    let (recipe, from) = (Recipe::read(&args.recipe)?, args.from.as_deref().map(Bundle::read).transpose()?);
    let job = Job { cases: &args.cases, replay: args.replay.as_deref(), out: &args.out, stop_after: args.stop_after };
    train(&recipe, from, &job, &args.device)?.write(&args.out.join("bundle"))?;
    println!("wrote {}", args.out.join("bundle").display());
    Ok(())
}

pub fn train(recipe: &Recipe, from: Option<Bundle>, job: &Job, device: &DeviceOptions) -> Result<Bundle> {
    let settings = recipe.tagger.as_ref().context("the recipe has no [tagger] table")?;
    let start = from.as_ref().map(|bundle| (&bundle.manifest.tagger, &bundle.tagger, &bundle.head));
    let (role, tagger, head) = learn(("tagger", &recipe.backbone, settings), start, recipe.seed, job, device)?;
    let mut manifest = Manifest::new(recipe.name.clone(), recipe.thresholds, role);
    let Some(Bundle { manifest: old, screen, adapters, .. }) = from else {
        return Ok(Bundle { manifest, tagger, head, screen: None, adapters: Default::default() });
    };
    (manifest.policy, manifest.judge, manifest.ranker) = (old.policy, old.judge, old.ranker);
    manifest.screen = old.screen.map(|role| uncalibrated(role.encoder));
    Ok(Bundle { manifest, tagger, head, screen, adapters })
}

/// Tunes the bundle's screen, or gives it one.
pub fn train_screen(recipe: &Recipe, from: Option<Bundle>, job: &Job, device: &DeviceOptions) -> Result<Bundle> {
    let settings = recipe.screen.as_ref().context("the recipe has no [screen] table")?;
    let mut bundle = from.context("a screen stands in front of a tagger: give its bundle with --from")?;
    let start = bundle.manifest.screen.as_ref().zip(bundle.screen.as_ref());
    let start = start.map(|(role, (lora, head))| (&role.encoder, lora, head));
    let (role, lora, head) =
        learn(("screen", &settings.backbone, &settings.training), start, recipe.seed, job, device)?;
    (bundle.manifest.screen, bundle.screen) = (Some(uncalibrated(role)), Some((lora, head)));
    Ok(bundle)
}

/// Until it is calibrated, a screen settles nothing: it may not know what the tagger has learned.
fn uncalibrated(encoder: TaggerRole) -> ScreenRole {
    ScreenRole { encoder, doubt: Doubt::ALWAYS }
}

fn learn(
    (stage, name, settings): (&str, &BackboneName, &Tagger),
    start: Option<(&TaggerRole, &Lora, &Head)>,
    seed: u64,
    job: &Job,
    device: &DeviceOptions,
) -> Result<(TaggerRole, Lora, Head)> {
    let backbone = Backbone::named(&name.id, &name.revision);
    let is_screen = stage == "screen";
    ensure!(backbone.config()?.is_encoder() == is_screen, "the screen needs a BERT encoder, and the tagger a decoder");
    let framing = if is_screen {
        Framing::Screen(backbone.word_piece()?.into())
    } else {
        Framing::Tagger(backbone.tokenizer()?.into())
    };
    let examples = read_examples(job.cases, &framing)?;
    let replay = job.replay.map_or(Ok(Vec::new()), |path| read_examples(path, &framing))?;

    let (rng, mut order) = (&mut ChaCha8Rng::seed_from_u64(seed), Vec::new());
    for _ in 0..settings.epochs {
        let mut epoch: Vec<_> = examples.iter().chain(replay.choose_multiple(rng, examples.len())).collect();
        epoch.shuffle(rng);
        order.extend(epoch);
    }
    let data: Vec<_> = order.iter().map(|example| (&example.tokens, &example.labels)).collect();
    let steps = batches(order, settings.batch_tokens, |example| example.tokens.len());
    eprintln!("{} tokens in {} steps", data.iter().map(|(tokens, _)| tokens.len()).sum::<usize>(), steps.len());

    let decoder = Decoder::load(backbone.config()?, backbone.weights()?, device.open()?, Some(settings.layers))?;
    let config = LoraConfig::new(&name.id, settings.rank, settings.alpha, &settings.targets, 0..settings.layers);
    let trainee = Trainee { decoder: &decoder, config, recording: settings.recording, easy_loss: settings.easy_loss };
    let backbone_crc32 = decoder.checksum(settings.layers)?;
    let start =
        start.map_or_else(|| trainee.first_weights(rng), |(role, lora, head)| trainee.weights_of(role, lora, head))?;

    let checkpoint_steps = settings.checkpoint_steps;
    let stage = Stage { name: stage, out: job.out, seed, checkpoint_steps, stop_after: job.stop_after };
    let weights =
        stage.train(start, (steps.len(), settings.learning_rate), (backbone_crc32, settings, data), |mut step| {
            let batch = &steps[step.index()];
            let (losses, gradients) = trainee.losses_and_gradients(step.weights, batch, &mut step.rng)?;
            let mut hard = File::options().create(true).append(true).open(job.out.join("hard.jsonl"))?;
            for (example, loss) in batch.iter().zip(&losses).filter(|&(_, &loss)| loss >= HARD_LOSS) {
                writeln!(hard, "{}", serde_json::json!({"id": example.case, "step": step.index() + 1, "loss": loss}))?;
            }
            let tokens = batch.iter().map(|example| example.tokens.len()).sum::<usize>() as f64;
            Ok((Some(gradients), figures([("loss", mean(losses)), ("tokens", tokens)])))
        })?;

    let (lora, head) = trainee.parts(&weights);
    Ok((TaggerRole { backbone: name.clone(), layers: settings.layers, backbone_crc32 }, lora, head))
}
