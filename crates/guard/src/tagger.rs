//! Scores every segment of a request's documents, in one pass over each window.

use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use candle_core::Tensor;
use edic_engine::{Encoding, Engine};
use edic_model::{Adapter, Tokenizer};
use futures_util::{StreamExt, TryStreamExt, stream};
use lru::LruCache;
use sha2::{Digest, Sha256};
use tokio::task::spawn_blocking;

use crate::api::Format;
use crate::blocking::{process, text_bytes};
use crate::head::Head;
use crate::limits::Limits;
use crate::segment::{self, Segment};
use crate::verdict::{Probabilities, Scored};
use crate::window::{Window, windows};
use crate::{Error, Result, prompt};

/// How many jobs one request keeps queued. Few, so that a huge request takes turns with small ones.
const JOBS_IN_FLIGHT: usize = 2;

type Key = [u8; 32];

pub struct Tagger {
    pub engine: Engine,
    pub tokenizer: Arc<Tokenizer>,
    pub adapter: Option<Arc<Adapter>>,
    pub depth: usize,
    pub head: Head,
    pub cache: Cache,
}

/// The scores of recent windows, under a digest of all that decides them.
pub struct Cache(Option<Mutex<LruCache<Key, Vec<Probabilities>>>>);

impl Cache {
    pub fn new(windows: usize) -> Self {
        Self(NonZeroUsize::new(windows).map(|windows| Mutex::new(LruCache::new(windows))))
    }

    fn key(prefix: &[u32], window: &Window) -> Key {
        let tokens = prefix.iter().chain(&window.tokens).map(|&id| id as usize);
        let spans = window.spans.iter().flat_map(|span| [span.start, span.end]);
        let numbers = [prefix.len(), window.tokens.len()].into_iter().chain(tokens).chain(spans);
        Sha256::digest(numbers.flat_map(usize::to_le_bytes).collect::<Vec<_>>()).into()
    }

    fn get(&self, key: &Key) -> Option<Vec<Probabilities>> {
        let found = self.0.as_ref()?.lock().ok()?.get(key).cloned();
        metrics::counter!("edic_cache_lookups_total", "result" => if found.is_some() { "hit" } else { "miss" })
            .increment(1);
        found
    }

    fn put(&self, key: Key, scores: &[Probabilities]) {
        if let Some(Ok(mut cache)) = self.0.as_ref().map(Mutex::lock) {
            cache.put(key, scores.to_vec());
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Memory {
    Cached,
    /// Every window goes through the model.
    Fresh,
}

/// A request, cut up and tokenized.
struct Plan {
    prefix: Vec<u32>,
    documents: Vec<(String, Vec<Segment>)>,
    /// Groups of windows that go to the engine together.
    jobs: Vec<Vec<Window>>,
    tokens: usize,
}

impl Tagger {
    /// The scored documents, and how many tokens were read.
    pub async fn score(
        self: &Arc<Self>,
        query: Option<String>,
        documents: Vec<String>,
        format: Format,
        limits: Limits,
        memory: Memory,
    ) -> Result<(Vec<Scored>, usize)> {
        let (tagger, bytes) = (self.clone(), text_bytes(&query, &documents));
        let Plan { prefix, documents, jobs, tokens } =
            process(bytes, move || tagger.plan(query.as_deref(), documents, format, &limits)).await?;
        let results = stream::iter(jobs).map(|job| self.score_windows(&prefix, job, memory)).buffered(JOBS_IN_FLIGHT);
        let mut scores = results.try_concat().await?.into_iter();
        Ok((documents.into_iter().map(|(text, segments)| Scored::new(text, segments, &mut scores)).collect(), tokens))
    }

    fn plan(&self, query: Option<&str>, documents: Vec<String>, format: Format, limits: &Limits) -> Result<Plan> {
        let started = Instant::now();
        let prefix = prompt::tagger(&self.tokenizer, query)?;
        limits.query_tokens().check(prefix.len())?;
        let (mut plan, mut room) = (Plan { prefix, documents: Vec::new(), jobs: Vec::new(), tokens: 0 }, 0usize);
        for text in documents {
            let reading = segment::read(&text, format, limits)?;
            for window in windows(&self.tokenizer, &reading)? {
                let tokens = plan.prefix.len() + window.tokens.len();
                plan.tokens += tokens;
                match plan.jobs.last_mut().filter(|_| tokens <= room) {
                    Some(job) => job.push(window),
                    None => {
                        plan.jobs.push(vec![window]);
                        room = self.engine.batch_tokens() / JOBS_IN_FLIGHT;
                    }
                }
                room = room.saturating_sub(tokens);
            }
            limits.input_tokens().check(plan.tokens)?;
            plan.documents.push((text, reading.segments));
        }
        metrics::histogram!("edic_tokenize_seconds").record(started.elapsed());
        Ok(plan)
    }

    /// The probabilities of the parts that `windows` own, in order.
    async fn score_windows(
        self: &Arc<Self>,
        prefix: &[u32],
        windows: Vec<Window>,
        memory: Memory,
    ) -> Result<Vec<Probabilities>> {
        let keys: Vec<Key> = windows.iter().map(|window| Cache::key(prefix, window)).collect();
        let cached: Vec<_> = keys.iter().map(|key| (memory == Memory::Cached).then(|| self.cache.get(key))?).collect();
        let missing = windows.iter().zip(&cached).filter(|(_, cached)| cached.is_none());
        let sequences: Vec<_> = missing.map(|(window, _)| [prefix, &window.tokens].concat()).collect();
        let mut hidden = if sequences.is_empty() {
            Vec::new().into_iter()
        } else {
            let encoding = Encoding { sequences, adapter: self.adapter.clone(), depth: self.depth };
            self.engine.encode(encoding).await?.into_iter()
        };
        let tagger = self.clone();
        let work = move || {
            let mut owned = Vec::new();
            for ((window, key), cached) in windows.into_iter().zip(keys).zip(cached) {
                let scores = match cached {
                    Some(scores) => scores,
                    None => tagger.probabilities(&hidden.next().expect("a result for each sequence"), &window)?,
                };
                if memory == Memory::Cached {
                    tagger.cache.put(key, &scores);
                }
                owned.extend_from_slice(&scores[window.owned]);
            }
            Ok(owned)
        };
        spawn_blocking(work).await?
    }

    fn probabilities(&self, hidden: &Tensor, window: &Window) -> Result<Vec<Probabilities>> {
        let probabilities = candle_nn::ops::softmax_last_dim(&self.head.logits(hidden, window)?)?;
        let probabilities = probabilities.flatten_all()?.to_vec1::<f32>()?;
        if !probabilities.iter().all(|p| p.is_finite()) {
            return Err(Error::NotFinite);
        }
        Ok(probabilities.as_chunks().0.to_vec())
    }
}
