//! The engine's thread: an encoding pass and a generation step take turns.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, mpsc};
use std::time::Instant;

use candle_core::{Device, Tensor};
use edic_model::{Decoder, Sequence};

use crate::generation::{Generation, Task};
use crate::scheduler::{Budget, Job, share_step, take};
use crate::{Completion, Encoding, Error, Result, Work};

struct Running {
    job: Job<Task, Vec<Completion>>,
    sequences: Vec<Generation>,
    failure: Option<Error>,
}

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
    prompts: &mut VecDeque<Job<Task, Vec<Completion>>>,
    running: &mut Vec<Running>,
) {
    running.retain(|one| !one.job.is_abandoned());
    let mut cached: usize = running.iter().map(|one| one.job.input.cached_tokens()).sum();
    let fits = |next: &Task, _: &[_]| {
        cached += next.cached_tokens();
        cached <= budget.cached_tokens
    };
    for job in take(prompts, fits) {
        match contained(|| Generation::new(&job.input, decoder)) {
            Ok(first) => running.push(Running { job, sequences: vec![first], failure: None }),
            Err(error) => job.finish(Err(error)),
        }
    }
}

/// One step of every running sequence. Those with the same adapter share a pass.
fn generate(decoder: &Decoder, budget: Budget, running: &mut Vec<Running>) {
    let unread = running.iter().flat_map(|one| &one.sequences).map(Generation::unread);
    let mut shares = share_step(unread, budget.prefill_tokens).into_iter();
    let mut steps: Vec<(Vec<usize>, &mut Running)> =
        running.iter_mut().map(|one| (shares.by_ref().take(one.sequences.len()).collect(), one)).collect();
    steps.retain(|(shares, _)| shares.iter().any(|&share| share > 0));
    let route = |(_, one): &(_, &mut Running)| one.job.input.adapter().map(Arc::as_ptr);
    steps.sort_by_key(route);
    for steps in steps.chunk_by_mut(|a, b| route(a) == route(b)) {
        let tokens = steps.iter().flat_map(|(shares, _)| shares).sum();
        match pass("generate", tokens, || forward(decoder, steps)) {
            Err(error) => steps.iter_mut().for_each(|(_, one)| one.failure = Some(error.clone())),
            Ok(logits) => {
                for ((_, one), logits) in steps.iter_mut().zip(logits) {
                    one.failure = contained(|| one.pick(decoder, &logits)).err();
                }
            }
        }
    }
    let is_over = |one: &mut Running| one.failure.is_some() || one.sequences.iter().all(|one| one.unread() == 0);
    for Running { job, sequences, failure } in running.extract_if(.., is_over) {
        job.finish(failure.map_or_else(|| Ok(sequences.into_iter().map(|one| one.completion).collect()), Err));
    }
}

/// A row of logits, after the index of the sequence that wants it.
type Wanted = (usize, Tensor);

/// Reads each sequence's share of tokens, and gives each job the logits that it wants.
fn forward(decoder: &Decoder, steps: &mut [(Vec<usize>, &mut Running)]) -> edic_model::Result<Vec<Vec<Wanted>>> {
    let (adapter, mut wanted) = (steps[0].1.job.input.adapter().cloned(), vec![Vec::new(); steps.len()]);
    let (mut batch, mut rows, mut owners, mut start) = (Vec::new(), Vec::new(), Vec::new(), 0);
    for (step, (shares, one)) in steps.iter_mut().enumerate() {
        for (index, (sequence, &share)) in one.sequences.iter_mut().zip(&*shares).enumerate() {
            if share > 0 {
                rows.extend(sequence.wanted_rows(&one.job.input, share).into_iter().map(|row| (start + row) as u32));
                owners.resize(rows.len(), (step, index));
                batch.push(sequence.advance(share));
                start += share;
            }
        }
    }
    let hidden = decoder.forward(&mut batch, adapter.as_deref(), decoder.depth())?;
    if !rows.is_empty() {
        let hidden = hidden.index_select(&Tensor::new(rows, hidden.device())?, 0)?;
        let logits = decoder.logits(&hidden)?.to_device(&Device::Cpu)?;
        for (row, (step, index)) in owners.into_iter().enumerate() {
            wanted[step].push((index, logits.get(row)?));
        }
    }
    Ok(wanted)
}

impl Running {
    fn pick(&mut self, decoder: &Decoder, wanted: &[Wanted]) -> Result<()> {
        for (index, logits) in wanted {
            // The first logits come when the prompt has been read, once for all the completions.
            if let Task::Write(prompt) = &self.job.input {
                for &sampling in &prompt.samplings[self.sequences.len()..] {
                    let mut fork = self.sequences[0].fork(sampling, decoder)?;
                    fork.pick(&self.job.input, logits)?;
                    self.sequences.push(fork);
                }
            }
            self.sequences[*index].pick(&self.job.input, logits)?;
        }
        Ok(())
    }
}
