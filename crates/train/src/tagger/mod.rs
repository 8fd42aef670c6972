//! `edic-train tagger`: trains the tagger's adapter and head by cross-entropy on each segment's label.

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result};
use edic_guard::DeviceOptions;
use edic_guard::bundle::{Bundle, Manifest, PolicyRole, TaggerRole, sha256};
use edic_model::{Backbone, Decoder, LoraConfig};
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::checkpoint::Checkpoint;
use crate::example::{Example, read_examples};
use crate::optimizer::{Adam, schedule};
use crate::progress;
use crate::recipe::{Recipe, Tagger as Settings};
use crate::trainee::Trainee;

/// A window with this loss had a wrong label, or several doubtful ones.
const HARD_LOSS: f32 = 1.0;

#[derive(clap::Args)]
pub struct Args {
    recipe: PathBuf,
    /// A case file, or a folder of them. Cases of the validation and test splits are left out
    #[arg(long, env = "EDIC_CASES", value_name = "PATH")]
    cases: PathBuf,
    /// Start from this bundle's tagger instead of from nothing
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

pub fn run(args: &Args) -> Result<()> {
    let Recipe { name, seed, backbone: backbone_name, thresholds, tagger: settings, .. } = Recipe::read(&args.recipe)?;
    let backbone = Backbone::named(&backbone_name.id, &backbone_name.revision);
    let tokenizer = backbone.tokenizer()?;
    let examples = read_examples(&args.cases, &tokenizer)?;
    let replay = args.replay.as_ref().map_or(Ok(Vec::new()), |path| read_examples(path, &tokenizer))?;
    let start = args.from.as_deref().map(Bundle::read).transpose()?;

    let rng = &mut ChaCha8Rng::seed_from_u64(seed);
    let batches = batches(&examples, &replay, &settings, rng);
    let (tokens, steps) = (batches.iter().map(|batch| count_tokens(batch)).sum::<usize>(), batches.len());
    eprintln!("{tokens} tokens in {steps} steps");

    let decoder = Decoder::load(backbone.config()?, backbone.weights()?, args.device.open()?, Some(settings.layers))?;
    let config = LoraConfig::new(&backbone_name.id, settings.rank, settings.alpha, &settings.targets, settings.layers);
    let trainee = Trainee { decoder: &decoder, config, recording: settings.recording, easy_loss: settings.easy_loss };
    let backbone_crc32 = decoder.checksum(settings.layers)?;
    let mut adam = Adam::new(match &start {
        Some(bundle) => trainee.weights_of(bundle)?,
        None => trainee.first_weights(rng)?,
    })?;
    std::fs::create_dir_all(&args.out).with_context(|| format!("cannot create {}", args.out.display()))?;
    let data: Vec<_> = batches.iter().flatten().map(|example| (&example.tokens, &example.labels)).collect();
    let run =
        sha256(&serde_json::to_vec(&(seed, backbone_crc32, &settings, start.map(|bundle| bundle.manifest), data))?);
    let checkpoint = Checkpoint { path: args.out.join("tagger.checkpoint"), run };
    checkpoint.restore(&mut adam)?;

    let mut hard = File::options().create(true).append(true).open(args.out.join("hard.jsonl"))?;
    let end = steps.min(adam.steps.saturating_add(args.stop_after.unwrap_or(steps)));
    let bar = progress::bar(steps).with_position(adam.steps as u64);
    bar.reset_eta();
    while adam.steps < end {
        let stretch = &batches[adam.steps..end.min(adam.steps + settings.checkpoint_steps)];
        let (started, mut losses) = (Instant::now(), Vec::new());
        for batch in stretch {
            // Seeded by the step, so that a resumed run draws what an unbroken one would.
            let rng = &mut ChaCha8Rng::seed_from_u64(seed ^ (adam.steps as u64) << 32);
            let (found, gradients) = trainee.losses_and_gradients(&adam.weights, batch, rng)?;
            adam.step(&gradients, settings.learning_rate * schedule(adam.steps, steps))?;
            losses.extend(batch.iter().zip(found));
            bar.inc(1);
        }
        checkpoint.save(&adam)?;
        for (example, loss) in losses.iter().filter(|(_, loss)| *loss >= HARD_LOSS) {
            writeln!(hard, "{}", serde_json::json!({"id": example.case, "step": adam.steps, "loss": loss}))?;
        }
        let rate =
            stretch.iter().map(|batch| count_tokens(batch)).sum::<usize>() as f64 / started.elapsed().as_secs_f64();
        let loss = losses.iter().map(|(_, loss)| loss).sum::<f32>() / losses.len() as f32;
        bar.suspend(|| eprintln!("step {}/{steps}: loss {loss:.4}, {rate:.0} tokens a second", adam.steps));
    }
    bar.finish_and_clear();

    let role = TaggerRole { backbone: backbone_name.clone(), layers: settings.layers, backbone_crc32 };
    let manifest = Manifest::new(name, thresholds, role, PolicyRole { backbone: backbone_name });
    let ((tagger, head), folder) = (trainee.parts(&adam.weights), args.out.join("bundle"));
    Bundle { manifest, tagger, head }.write(&folder)?;
    println!("wrote {} after {} of {steps} steps", folder.display(), adam.steps);
    Ok(())
}

fn count_tokens(batch: &[&Example]) -> usize {
    batch.iter().map(|example| example.tokens.len()).sum()
}

fn batches<'a>(
    examples: &'a [Example],
    replay: &'a [Example],
    settings: &Settings,
    rng: &mut impl Rng,
) -> Vec<Vec<&'a Example>> {
    let mut batches = Vec::<Vec<_>>::new();
    for _ in 0..settings.epochs {
        let mut order: Vec<_> = examples.iter().chain(replay.choose_multiple(rng, examples.len())).collect();
        order.shuffle(rng);
        for example in order {
            match batches.last_mut().filter(|batch| count_tokens(batch) < settings.batch_tokens) {
                Some(batch) => batch.push(example),
                None => batches.push(vec![example]),
            }
        }
    }
    batches
}
