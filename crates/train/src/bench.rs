//! `edic-train bench`: times a backbone on a device, or compares that device's results with the CPU's.

use std::time::Instant;

use anyhow::{Result, ensure};
use candle_core::{Device, Tensor};
use edic_guard::DeviceOptions;
use edic_guard::span::Span;
use edic_guard::window::Window;
use edic_model::ops::{self, DeviceChoice};
use edic_model::{Backbone, Decoder, Lora, LoraConfig, Recording, Sequence, Target};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::json;

use crate::optimizer::Adam;
use crate::tagger::example::Example;
use crate::tagger::trainee::Trainee;

const TARGETS: [Target; 5] = [Target::QProj, Target::KProj, Target::VProj, Target::OProj, Target::DownProj];
/// The relative error allowed between two devices that both multiply in bf16.
const TOLERANCE: f32 = 0.08;

#[derive(Clone, Copy, clap::ValueEnum)]
enum Work {
    /// One sequence through every layer, without the output head
    Pass,
    /// Greedy decoding of --sequences sequences, after prompts of --tokens tokens
    Decode,
    /// A whole step of the tagger's training, with rank 16
    Train,
    /// Compare logits, cached decoding and an adapter's gradients with the CPU's, and fail if they differ
    Agree,
}

#[derive(clap::Args)]
pub struct Args {
    work: Work,
    /// A folder, or an id on the Hugging Face hub
    #[arg(long, env = "EDIC_BACKBONE")]
    backbone: String,
    #[arg(long, env = "EDIC_REVISION", default_value = "main")]
    revision: String,
    /// Use only the first layers
    #[arg(long, env = "EDIC_LAYERS")]
    layers: Option<usize>,
    /// Tokens in a sequence
    #[arg(long, env = "EDIC_TOKENS", default_value_t = 512, value_parser = clap::value_parser!(u32).range(16..))]
    tokens: u32,
    #[arg(long, env = "EDIC_SEQUENCES", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    sequences: u32,
    /// Timed repeats, after two that are not timed
    #[arg(long, env = "EDIC_REPEATS", default_value_t = 7, value_parser = clap::value_parser!(u32).range(1..))]
    repeats: u32,
    #[command(flatten)]
    device: DeviceOptions,
}

pub fn run(args: &Args) -> Result<()> {
    let backbone = Backbone::named(&args.backbone, &args.revision);
    let load = |ops| -> Result<Decoder> {
        let mut config = backbone.config()?;
        config.num_hidden_layers = args.layers.unwrap_or(config.num_hidden_layers);
        Ok(Decoder::load(config, backbone.weights()?, ops, None)?)
    };
    let (decoder, rng) = (load(args.device.open()?)?, &mut ChaCha8Rng::seed_from_u64(0));
    let vocabulary = decoder.config().vocab_size as u32;
    let batch: Vec<Vec<u32>> =
        (0..args.sequences).map(|_| (0..args.tokens).map(|_| rng.random_range(0..vocabulary)).collect()).collect();
    let config = LoraConfig::new(&args.backbone, 16, 32.0, &TARGETS, 0..decoder.depth());

    let mut report = json!({
        "backbone": args.backbone, "layers": decoder.depth(), "device": decoder.ops().device_name(), "kernel": decoder.ops().kernel(),
        "sequences": args.sequences, "tokens": args.tokens,
    });
    let (seconds, tokens) = match args.work {
        Work::Pass => (time_pass(&decoder, &batch, args.repeats)?, args.sequences * args.tokens),
        Work::Decode => (time_decoding(&decoder, &batch, args.repeats)?, args.sequences),
        Work::Train => (time_training(&decoder, config, batch, args.repeats, rng)?, args.sequences * args.tokens),
        Work::Agree => {
            let errors = compare(&decoder, &load(ops::open(DeviceChoice::Cpu, None)?)?, config, &batch, rng)?;
            errors.iter().for_each(|(name, error)| report[name] = json!(error));
            println!("{report}");
            ensure!(errors.iter().all(|(_, error)| *error <= TOLERANCE), "an error is above {TOLERANCE}");
            return Ok(());
        }
    };
    report["median_ms"] = json!(seconds * 1e3);
    report["tokens_per_second"] = json!(f64::from(tokens) / seconds);
    println!("{report}");
    Ok(())
}

fn median_seconds(decoder: &Decoder, repeats: u32, mut work: impl FnMut() -> Result<()>) -> Result<f64> {
    let time = |_| {
        let started = Instant::now();
        work()?;
        decoder.ops().device().synchronize()?;
        Ok(started.elapsed().as_secs_f64())
    };
    let mut times = (0..repeats + 2).map(time).collect::<Result<Vec<f64>>>()?.split_off(2);
    times.sort_by(f64::total_cmp);
    Ok(times[times.len() / 2])
}

fn time_pass(decoder: &Decoder, batch: &[Vec<u32>], repeats: u32) -> Result<f64> {
    let mut batch: Vec<Sequence> = batch.iter().map(|tokens| tokens[..].into()).collect();
    median_seconds(decoder, repeats, || Ok(decoder.forward(&mut batch, None, decoder.depth()).map(drop)?))
}

fn time_decoding(decoder: &Decoder, batch: &[Vec<u32>], repeats: u32) -> Result<f64> {
    let mut caches = Vec::new();
    for tokens in batch {
        let mut cache = decoder.cache(tokens.len() + repeats as usize + 2)?;
        decoder.forward(&mut [Sequence { tokens, cache: Some(&mut cache) }], None, decoder.depth())?;
        caches.push(cache);
    }
    let mut last = vec![0; batch.len()];
    median_seconds(decoder, repeats, || {
        let step = last.chunks(1).zip(&mut caches).map(|(tokens, cache)| Sequence { tokens, cache: Some(cache) });
        let hidden = decoder.forward(&mut step.collect::<Vec<_>>(), None, decoder.depth())?;
        last = decoder.logits(&hidden)?.argmax(1)?.to_vec1()?;
        Ok(())
    })
}

fn time_training(
    decoder: &Decoder,
    config: LoraConfig,
    batch: Vec<Vec<u32>>,
    repeats: u32,
    rng: &mut impl Rng,
) -> Result<f64> {
    let example = |tokens: Vec<u32>| {
        let spans: Vec<_> = (0..tokens.len() / 16).map(|index| Span::new(16 * index, 16 * (index + 1))).collect();
        let labels = (0..spans.len() as u32).map(|index| index % 3).collect();
        Example {
            case: String::new(),
            window: Window { tokens: tokens.clone(), first_part: 0, owned: 0..spans.len(), spans },
            tokens,
            labels,
        }
    };
    let examples: Vec<Example> = batch.into_iter().map(example).collect();
    let trainee = Trainee { decoder, config, recording: Recording::Everything, easy_loss: 0.0 };
    let mut adam = Adam::new(trainee.first_weights(rng)?)?;
    median_seconds(decoder, repeats, || {
        let (_, gradients) =
            trainee.losses_and_gradients(&adam.weights, &Vec::from_iter(&examples), &mut rand::rng())?;
        adam.step(&gradients, 1e-4)
    })
}

/// The relative errors of `subject` against `reference`.
fn compare(
    subject: &Decoder,
    reference: &Decoder,
    config: LoraConfig,
    batch: &[Vec<u32>],
    rng: &mut impl Rng,
) -> Result<Vec<(&'static str, f32)>> {
    let mut lora = Lora::new(config, reference.config(), &Device::Cpu, rng)?;
    for tensor in lora.tensors.values_mut() {
        *tensor = tensor.randn_like(0.0, 0.01)?;
    }
    let batch: Vec<&[u32]> = batch.iter().map(Vec::as_slice).collect();
    let d_hidden = Tensor::randn(0f32, 1.0, (batch.concat().len(), reference.config().hidden_size), &Device::Cpu)?;
    let results = |decoder: &Decoder| -> Result<[Tensor; 3]> {
        let (adapter, depth) = (decoder.adapter(&lora)?, decoder.depth());
        let (hidden, tape) = decoder.record(&batch, &adapter, depth, Recording::LayerInputs)?;
        let gradients = decoder.backward(tape, &d_hidden.to_device(decoder.ops().device())?)?;
        let gradients = gradients.values().map(Tensor::flatten_all).collect::<Result<Vec<_>, _>>()?;
        let (mut cache, mut steps) = (decoder.cache(batch[0].len())?, Vec::new());
        for tokens in batch[0][..8].chunks(4).chain(batch[0][8..16].chunks(1)) {
            steps.push(decoder.forward(&mut [Sequence { tokens, cache: Some(&mut cache) }], Some(&adapter), depth)?);
        }
        Ok([decoder.logits(&hidden)?, Tensor::cat(&steps, 0)?, Tensor::cat(&gradients, 0)?])
    };
    let pairs = results(subject)?.into_iter().zip(results(reference)?);
    let error = |(name, (actual, expected)): (_, (Tensor, Tensor))| {
        let squares =
            ((actual.to_device(&Device::Cpu)? - &expected)?.sqr()?.sum_all()? / expected.sqr()?.sum_all()?)?;
        Ok((name, squares.to_scalar::<f32>()?.sqrt()))
    };
    ["logits_error", "cached_decoding_error", "gradients_error"].into_iter().zip(pairs).map(error).collect()
}
