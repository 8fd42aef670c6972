//! `edic-train tagger`: trains the tagger's adapter and head by cross-entropy on each segment's label.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use candle_core::{Device, Tensor, Var};
use edic_guard::DeviceOptions;
use edic_guard::bundle::{Bundle, Manifest, PolicyRole, TaggerRole, sha256};
use edic_guard::head::Head;
use edic_model::{Backbone, Decoder, Lora, LoraConfig, Recording, Tensors};
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::checkpoint::Checkpoint;
use crate::example::{Example, read_examples};
use crate::optimizer::{Adam, schedule};
use crate::progress;
use crate::recipe::{Recipe, Tagger as Settings};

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
    let trainee = Trainee { decoder: &decoder, config, recording: settings.recording };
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

    let end = steps.min(adam.steps.saturating_add(args.stop_after.unwrap_or(steps)));
    let bar = progress::bar(steps).with_position(adam.steps as u64);
    bar.reset_eta();
    while adam.steps < end {
        let stretch = &batches[adam.steps..end.min(adam.steps + settings.checkpoint_steps)];
        let (started, mut losses) = (Instant::now(), 0.0);
        for batch in stretch {
            let (loss, gradients) = trainee.loss_and_gradients(&adam.weights, batch)?;
            adam.step(&gradients, settings.learning_rate * schedule(adam.steps, steps))?;
            losses += loss;
            bar.inc(1);
        }
        checkpoint.save(&adam)?;
        let rate =
            stretch.iter().map(|batch| count_tokens(batch)).sum::<usize>() as f64 / started.elapsed().as_secs_f64();
        let loss = losses / stretch.len() as f32;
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

/// The tagger in training. Its weights are one map, which holds the adapter's tensors and the head's.
pub struct Trainee<'a> {
    pub decoder: &'a Decoder,
    pub config: LoraConfig,
    pub recording: Recording,
}

impl Trainee<'_> {
    pub fn first_weights(&self, rng: &mut impl Rng) -> Result<Tensors> {
        let backbone = self.decoder.config();
        let mut weights = Lora::new(self.config.clone(), backbone, self.decoder.ops().device(), rng)?.tensors;
        weights.extend(Head::new(backbone.hidden_size, rng)?.0);
        Ok(weights)
    }

    fn weights_of(&self, Bundle { manifest, tagger, head }: &Bundle) -> Result<Tensors> {
        let shape = |config: &LoraConfig| {
            (config.r, config.lora_alpha, config.target_modules.clone(), config.layers_to_transform.clone())
        };
        ensure!(
            shape(&tagger.config) == shape(&self.config)
                && manifest.tagger.backbone_crc32 == self.decoder.checksum(self.decoder.depth())?,
            "the recipe must have the backbone, layers, rank, alpha and targets of the bundle {}",
            manifest.name
        );
        let mut weights = head.0.clone();
        for (name, tensor) in &tagger.tensors {
            weights.insert(name.clone(), tensor.to_device(self.decoder.ops().device())?);
        }
        Ok(weights)
    }

    fn parts(&self, weights: &Tensors) -> (Lora, Head) {
        let (tensors, head) = weights.clone().into_iter().partition(|(name, _)| name.contains(".lora_"));
        (Lora { config: self.config.clone(), tensors }, Head(head))
    }

    /// The loss is summed over each window's segments and averaged over the windows.
    pub fn loss_and_gradients(&self, weights: &Tensors, batch: &[&Example]) -> Result<(f32, Tensors)> {
        let (lora, mut head) = self.parts(weights);
        let adapter = self.decoder.adapter(&lora)?;
        let sequences: Vec<&[u32]> = batch.iter().map(|example| &example.tokens[..]).collect();
        let (hidden, tape) = self.decoder.record(&sequences, &adapter, self.decoder.depth(), self.recording)?;

        // The head is small, so candle differentiates it. The decoder's own backward takes over at `hidden`.
        for weight in head.0.values_mut() {
            *weight = Var::from_tensor(weight)?.into_inner();
        }
        let (hidden, mut inputs, mut losses, mut end) = (hidden.to_device(&Device::Cpu)?, Vec::new(), Vec::new(), 0);
        for Example { tokens, window, labels } in batch {
            inputs.push(Var::from_tensor(&hidden.narrow(0, end, tokens.len())?)?);
            end += tokens.len();
            let logits = head.logits(&inputs[inputs.len() - 1], window)?.narrow(0, window.owned.start, labels.len())?;
            let mean = candle_nn::loss::cross_entropy(&logits, &Tensor::new(&labels[..], &Device::Cpu)?)?;
            losses.push((mean * labels.len() as f64)?);
        }
        let loss = Tensor::stack(&losses, 0)?.mean_all()?;
        let found = loss.backward()?;
        let gradient = |of: &Tensor| found.get(of).map(Tensor::detach).context("the head cut a gradient");

        let d_hidden = Tensor::cat(&inputs.iter().map(|input| gradient(input)).collect::<Result<Vec<_>>>()?, 0)?;
        let mut gradients = self.decoder.backward(tape, &d_hidden.to_device(self.decoder.ops().device())?)?;
        for (name, weight) in &head.0 {
            gradients.insert(name.clone(), gradient(weight)?);
        }
        Ok((loss.to_scalar()?, gradients))
    }
}
