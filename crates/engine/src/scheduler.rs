//! Decides what runs next, from token counts alone.

use std::collections::VecDeque;
use std::time::Instant;

use tokio::sync::oneshot;

use crate::Result;

#[derive(Clone, Copy)]
pub struct Budget {
    /// Tokens in one encoding pass.
    pub encode_tokens: usize,
    /// Prompt tokens in one generation step. Encoding waits for at most one such step.
    pub prefill_tokens: usize,
    /// Room in the KV caches of all running generations together.
    pub cached_tokens: usize,
}

impl Budget {
    pub const CPU: Self = Self { encode_tokens: 768, prefill_tokens: 192, cached_tokens: 32_768 };
    pub const GPU: Self = Self { encode_tokens: 16_384, prefill_tokens: 2048, cached_tokens: 131_072 };
}

pub struct Job<I, O> {
    pub input: I,
    reply: oneshot::Sender<Result<O>>,
    waiting: Option<Waiting>,
}

/// Counts a job in the queue's depth until it starts or is dropped.
struct Waiting(Instant);

impl Drop for Waiting {
    fn drop(&mut self) {
        metrics::gauge!("edic_queue_depth").decrement(1);
        metrics::histogram!("edic_queue_seconds").record(self.0.elapsed());
    }
}

impl<I, O> Job<I, O> {
    pub fn new(input: I, reply: oneshot::Sender<Result<O>>) -> Self {
        metrics::gauge!("edic_queue_depth").increment(1);
        Self { input, reply, waiting: Some(Waiting(Instant::now())) }
    }

    pub fn is_abandoned(&self) -> bool {
        self.reply.is_closed()
    }

    pub fn finish(self, result: Result<O>) {
        // A caller that has gone needs no answer.
        let _ = self.reply.send(result);
    }
}

/// Takes jobs from the front of `queue`, in order, for as long as `admit` agrees. Abandoned jobs are dropped.
pub fn take<I, O>(queue: &mut VecDeque<Job<I, O>>, mut admit: impl FnMut(&I, &[Job<I, O>]) -> bool) -> Vec<Job<I, O>> {
    queue.retain(|job| !job.is_abandoned());
    let mut taken = Vec::new();
    while let Some(mut job) = queue.pop_front_if(|job| admit(&job.input, &taken)) {
        job.waiting = None;
        taken.push(job);
    }
    taken
}

/// How many of each sequence's `unread` tokens go into the next step: one for each that is decoding, and up to
/// `budget` for the prompts, oldest first.
pub fn share_step(unread: impl Iterator<Item = usize>, mut budget: usize) -> Vec<usize> {
    let share = |unread: usize| {
        if unread == 1 {
            return 1;
        }
        let chunk = unread.min(budget);
        budget -= chunk;
        chunk
    };
    unread.map(share).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn take_keeps_order_and_drops_abandoned_jobs() {
        let (mut queue, mut callers) = (VecDeque::<Job<usize, ()>>::new(), Vec::new());
        for tokens in [3, 4, 5, 6, 1] {
            let (reply, caller) = oneshot::channel();
            queue.push_back(Job::new(tokens, reply));
            callers.extend((tokens != 4).then_some(caller));
        }
        let taken = take(&mut queue, |next, taken| next + taken.iter().map(|job| job.input).sum::<usize>() <= 10);
        assert_eq!(taken.iter().map(|job| job.input).collect::<Vec<_>>(), [3, 5]);
        assert_eq!(queue.len(), 2);
    }

    #[test]
    fn a_long_prompt_does_not_stop_decoding() {
        assert_eq!(share_step([1, 30, 500, 40, 1].into_iter(), 100), [1, 30, 70, 0, 1]);
    }
}
