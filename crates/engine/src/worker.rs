//! The engine's thread: an encoding pass and a generation step take turns.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, mpsc};
use std::time::Instant;

use candle_core::{Device, Tensor};
use edic_model::{Decoder, Sequence};

use crate::generation::Generation;
use crate::scheduler::{Budget, Job, share_step, take};
use crate::{Completion, Encoding, Error, Prompt, Result, Work};

type Running = (Job<Prompt, Completion>, Generation);

pub fn run(decoder: &Decoder, budget: Budget, arrivals: &mpsc::Receiver<Work>) {
    let (mut encodings, mut prompts, mut running) = (VecDeque::new(), VecDeque::new(), Vec::<Running>::new());
    loop {
        let idle = encodings.is_empty() && prompts.is_empty() && running.is_empty();
        let Ok(first) = idle.then(|| arrivals.recv()).transpose() else { return };
        for work in first.into_iter().chain(arrivals.try_iter()) {
            match work {
                Work::Encode(job) => encodings.push_back(job),
                Work::Generate(job) => prompts.push_back(job),
            }
        }
        encode(decoder, take(&mut encodings, |next, taken| shares_a_pass(next, taken, budget)));
        admit(decoder, budget, &mut prompts, &mut running);
        generate(decoder, budget, &mut running);
    }
}

fn tokens(encoding: &Encoding) -> usize {
    encoding.sequences.iter().map(Vec::len).sum()
}

fn shares_a_pass(next: &Encoding, taken: &[Job<Encoding, Vec<Tensor>>], budget: Budget) -> bool {
    let route = |encoding: &Encoding| (encoding.adapter.as_ref().map(Arc::as_ptr), encoding.depth);
    let total = tokens(next) + taken.iter().map(|job| tokens(&job.input)).sum::<usize>();
    taken.first().is_none_or(|first| route(&first.input) == route(next) && total <= budget.encode_tokens)
}

/// A panic in `work` becomes an error for its jobs, and the thread goes on.
fn contained<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|_| Error::model("it panicked"))?
}

fn pass<T>(kind: &'static str, tokens: usize, work: impl FnOnce() -> edic_model::Result<T>) -> Result<T> {
    let started = Instant::now();
    let result = contained(|| work().map_err(Error::model));
    metrics::histogram!("edic_inference_seconds", "kind" => kind).record(started.elapsed());
    metrics::histogram!("edic_batch_tokens", "kind" => kind).record(tokens as f64);
    result
}

fn encode(decoder: &Decoder, jobs: Vec<Job<Encoding, Vec<Tensor>>>) {
    let Some(Job { input: first, .. }) = jobs.first() else { return };
    metrics::histogram!("edic_batch_jobs").record(jobs.len() as f64);
    let hidden = pass("encode", jobs.iter().map(|job| tokens(&job.input)).sum(), || {
        let sequences = jobs.iter().flat_map(|job| &job.input.sequences);
        let mut batch: Vec<Sequence> = sequences.map(|tokens| tokens[..].into()).collect();
        Ok(decoder.forward(&mut batch, first.adapter.as_deref(), first.depth)?.to_device(&Device::Cpu)?)
    });
    let mut end = 0;
    for job in jobs {
        let rows = job.input.sequences.iter().map(|tokens| {
            end += tokens.len();
            hidden.clone()?.narrow(0, end - tokens.len(), tokens.len()).map_err(Error::model)
        });
        let rows = rows.collect();
        job.finish(rows);
    }
}

fn admit(
    decoder: &Decoder,
    budget: Budget,
    prompts: &mut VecDeque<Job<Prompt, Completion>>,
    running: &mut Vec<Running>,
) {
    running.retain(|(job, _)| !job.is_abandoned());
    let mut cached: usize = running.iter().map(|(job, _)| job.input.cached_tokens()).sum();
    let fits = |next: &Prompt, _: &[_]| {
        cached += next.cached_tokens();
        cached <= budget.cached_tokens
    };
    for job in take(prompts, fits) {
        match contained(|| Generation::new(&job.input, decoder)) {
            Ok(generation) => running.push((job, generation)),
            Err(error) => job.finish(Err(error)),
        }
    }
}

fn generate(decoder: &Decoder, budget: Budget, running: &mut Vec<Running>) {
    if running.is_empty() {
        return;
    }
    let shares = share_step(running.iter().map(|(_, generation)| generation.unread()), budget.prefill_tokens);
    let logits = pass("generate", shares.iter().sum(), || {
        let (mut batch, mut last_rows, mut end) = (Vec::new(), Vec::new(), 0);
        for ((_, generation), &share) in running.iter_mut().zip(&shares).filter(|&(_, &share)| share > 0) {
            end += share as u32;
            last_rows.extend((share == generation.unread()).then_some(end - 1));
            batch.push(generation.advance(share));
        }
        let hidden = decoder.forward(&mut batch, None, decoder.depth())?;
        if last_rows.is_empty() {
            return Ok(Vec::new());
        }
        let hidden = hidden.index_select(&Tensor::new(&last_rows[..], hidden.device())?, 0)?;
        let logits = decoder.logits(&hidden)?.to_device(&Device::Cpu)?;
        (0..last_rows.len()).map(|row| Ok(logits.get(row)?)).collect()
    });
    let mut logits = logits.map(Vec::into_iter);
    for (job, mut generation) in std::mem::take(running) {
        let outcome = match &mut logits {
            Err(error) => Err(error.clone()),
            Ok(_) if generation.unread() > 0 => Ok(None),
            Ok(rows) => {
                contained(|| generation.draw(&job.input, &rows.next().expect("a row for each sequence that was read")))
            }
        };
        match outcome.transpose() {
            Some(result) => job.finish(result),
            None => running.push((job, generation)),
        }
    }
}
