//! The decoder: packed batches in, hidden states or logits out.
//! It also runs BERT encoders, which have no cache and no logits.

use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use candle_core::Tensor;

use crate::embedding::Embedding;
use crate::error::{Error, Result};
use crate::layer::{Layer, Pass};
use crate::norm::Norm;
use crate::ops::{LayerCache, Matrix, Ops, Span};
use crate::{Adapter, Config, Lora, Weights};

/// Fewer tokens than this would wait on the weights.
const LEAST_PART: usize = 64;

/// The keys and values of the tokens that one sequence has seen.
pub struct KvCache {
    layers: Vec<LayerCache>,
    len: usize,
    capacity: usize,
}

/// One sequence of a batch. With a cache, `tokens` continue what the cache holds.
pub struct Sequence<'a> {
    pub tokens: &'a [u32],
    pub cache: Option<&'a mut KvCache>,
}

impl<'a> From<&'a [u32]> for Sequence<'a> {
    fn from(tokens: &'a [u32]) -> Self {
        Self { tokens, cache: None }
    }
}

impl Sequence<'_> {
    pub(crate) fn past(&self) -> usize {
        self.cache.as_ref().map_or(0, |cache| cache.len)
    }
}

pub struct Decoder {
    config: Config,
    ops: Arc<dyn Ops>,
    embedding: Embedding,
    pub(crate) final_norm: Norm,
    /// The layers that are always in memory.
    lower: Vec<Layer>,
    /// For each layer, the checksum of the weights up to and including it.
    checksums: Vec<u32>,
    /// If the decoder can write: where the rest of it is read from, and that rest once it has been.
    upper: Option<(Mutex<Weights>, OnceLock<Upper>)>,
}

const HEAD: &str = "lm_head.weight";

struct Upper {
    layers: Vec<Layer>,
    head: Box<dyn Matrix>,
}

impl Decoder {
    /// Loads the first `depth` layers, or with `None` all of them and the output head.
    pub fn load(config: Config, weights: Weights, ops: Arc<dyn Ops>, depth: Option<usize>) -> Result<Self> {
        if let Some(depth) = depth {
            return Self::load_merged(config, &mut { weights }, ops, depth, None);
        }
        let depth = config.num_hidden_layers;
        let decoder = Self::load_lazily(config, weights, ops, depth)?;
        decoder.upper()?;
        Ok(decoder)
    }

    /// Loads the first `depth` layers, and checks the others. They and the output head are loaded when they are first run.
    pub fn load_lazily(config: Config, mut weights: Weights, ops: Arc<dyn Ops>, depth: usize) -> Result<Self> {
        if config.is_encoder() {
            return Err(Error::Input("a BERT encoder cannot write".into()));
        }
        let mut decoder = Self::load_merged(config, &mut weights, ops, depth, None)?;
        for index in depth..decoder.config.num_hidden_layers {
            Layer::load(index, &decoder.config, &mut weights, decoder.ops(), None)?;
            decoder.checksums.push(weights.checksum());
        }
        if !decoder.config.tie_word_embeddings {
            weights.read(HEAD, decoder.embedding.table.dims(), decoder.ops.device())?;
        }
        Ok(Self { upper: Some((Mutex::new(weights), OnceLock::new())), ..decoder })
    }

    /// Loads the first `depth` layers. An adapter that is `merged` into their weights costs nothing to run.
    pub fn load_merged(
        config: Config,
        weights: &mut Weights,
        ops: Arc<dyn Ops>,
        depth: usize,
        merged: Option<&Lora>,
    ) -> Result<Self> {
        merged.map_or(Ok(()), |lora| lora.check(&config))?;
        if !(1..=config.num_hidden_layers).contains(&depth) {
            return Err(Error::Input(format!("{depth} layers asked of a backbone with {}", config.num_hidden_layers)));
        }
        let embedding = Embedding::load(&config, weights, ops.device())?;
        let last = format!("encoder.layer.{}.output.LayerNorm", config.num_hidden_layers - 1);
        let final_norm =
            Norm::load(if config.is_encoder() { &last } else { "model.norm" }, &config, weights, ops.device())?;
        let (mut lower, mut checksums) = (Vec::new(), Vec::new());
        for index in 0..depth {
            lower.push(Layer::load(index, &config, weights, &*ops, merged)?);
            checksums.push(weights.checksum());
        }
        Ok(Self { config, ops, embedding, final_norm, lower, checksums, upper: None })
    }

    /// The first call must not come from a kernel's thread, which could take up another pass while it holds the lock.
    fn upper(&self) -> Result<&Upper> {
        let headless = || Error::Input("the decoder was loaded without its output head".into());
        let (weights, upper) = self.upper.as_ref().ok_or_else(headless)?;
        let weights = &mut *weights.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(upper) = upper.get() {
            return Ok(upper);
        }
        let (config, ops) = (&self.config, self.ops());
        weights.rewind(self.checksums[self.lower.len() - 1]);
        let layers = (self.lower.len()..self.depth()).map(|index| Layer::load(index, config, weights, ops, None));
        let layers = layers.collect::<Result<_>>()?;
        if Some(&weights.checksum()) != self.checksums.last() {
            return Err(Error::Input("the backbone's weights have changed on disk since the start".into()));
        }
        let head = match config.tie_word_embeddings {
            true => ops.frozen(&self.embedding.table, None)?,
            false => ops.frozen(&weights.read(HEAD, self.embedding.table.dims(), ops.device())?, None)?,
        };
        Ok(upper.get_or_init(|| Upper { layers, head }))
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    pub fn ops(&self) -> &dyn Ops {
        &*self.ops
    }

    /// How many layers it can run.
    pub fn depth(&self) -> usize {
        self.checksums.len()
    }

    /// The CRC-32 of the weights that a pass through `depth` layers uses.
    pub fn checksum(&self, depth: usize) -> Result<u32> {
        let found = self.checksums.get(depth.wrapping_sub(1)).copied();
        found.ok_or_else(|| Error::Input(format!("{depth} layers asked, {} loaded", self.depth())))
    }

    pub fn adapter(&self, lora: &Lora) -> Result<Adapter> {
        lora.check(&self.config)?;
        let adapter = Adapter::new(self.ops(), &self.config, lora)?;
        // A GPU orders work within a thread only, and another thread may run the adapter.
        self.ops.device().synchronize()?;
        Ok(adapter)
    }

    /// An empty cache with room for `capacity` tokens.
    pub fn cache(&self, capacity: usize) -> Result<KvCache> {
        self.upper()?;
        let layers = (0..self.depth()).map(|_| Ok(self.ops.cache(self.config.heads(), capacity)?));
        Ok(KvCache { layers: layers.collect::<Result<_>>()?, len: 0, capacity })
    }

    pub fn copy_cache(&self, cache: &KvCache) -> Result<KvCache> {
        let layers = cache.layers.iter().map(|layer| Ok(self.ops.copy_cache(layer)?));
        Ok(KvCache { layers: layers.collect::<Result<_>>()?, ..*cache })
    }

    /// Runs `depth` layers and the final norm. The result has a row for each token, sequence after sequence.
    pub fn forward(&self, batch: &mut [Sequence], adapter: Option<&Adapter>, depth: usize) -> Result<Tensor> {
        let layers = self.layers_to(depth)?;
        self.on_workers(|| {
            if let Some(middle) = self.middle(batch.iter().map(|sequence| sequence.tokens.len()), LEAST_PART) {
                let (first, second) = batch.split_at_mut(middle);
                let halves =
                    rayon::join(|| self.forward(first, adapter, depth), || self.forward(second, adapter, depth));
                return Ok(Tensor::cat(&[halves.0?, halves.1?], 0)?);
            }
            let (pass, mut hidden) = self.begin(batch, adapter)?;
            for (index, layer) in layers.iter().enumerate() {
                let spans = batch.iter_mut().map(|sequence| Span {
                    len: sequence.tokens.len(),
                    past: sequence.past(),
                    cache: sequence.cache.as_mut().map(|cache| &mut cache.layers[index]),
                });
                hidden = layer.forward(&pass, hidden, &mut spans.collect::<Vec<_>>())?.0;
            }
            for sequence in batch.iter_mut() {
                if let Some(cache) = &mut sequence.cache {
                    cache.len += sequence.tokens.len();
                }
            }
            self.final_norm.apply(&pass, &hidden)
        })
    }

    pub fn logits(&self, hidden: &Tensor) -> Result<Tensor> {
        let head = &self.upper()?.head;
        self.on_workers(|| Ok(head.apply(hidden, None)?))
    }

    pub fn logits_backward(&self, d_logits: &Tensor) -> Result<Tensor> {
        let head = &self.upper()?.head;
        self.on_workers(|| Ok(head.apply_transposed(d_logits, None)?))
    }

    pub(crate) fn layers_to(&self, depth: usize) -> Result<Vec<&Layer>> {
        self.checksum(depth)?;
        let upper = if depth > self.lower.len() { &self.upper()?.layers[..] } else { &[] };
        Ok(self.lower.iter().chain(upper).take(depth).collect())
    }

    /// Checks the batch and embeds its tokens.
    pub(crate) fn begin<'a>(&'a self, batch: &[Sequence], adapter: Option<&'a Adapter>) -> Result<(Pass<'a>, Tensor)> {
        for sequence in batch {
            let context = self.config.max_position_embeddings;
            let room = sequence.cache.as_ref().map_or(context, |cache| cache.capacity.min(context));
            let end = sequence.past() + sequence.tokens.len();
            if sequence.tokens.is_empty() || end > room {
                return Err(Error::Input(format!("a sequence needs 1 to {room} tokens, and one has {end}")));
            }
        }
        if batch
            .iter()
            .flat_map(|sequence| sequence.tokens)
            .max()
            .is_none_or(|&id| id as usize >= self.config.vocab_size)
        {
            return Err(Error::Input("the batch is empty or has a token beyond the vocabulary".into()));
        }
        let (embedded, rotation) = self.embedding.embed(batch)?;
        let pass =
            Pass { ops: self.ops(), heads: self.config.heads(), eps: self.config.rms_norm_eps, rotation, adapter };
        Ok((pass, embedded))
    }

    /// Where to cut a batch in two parts of `least` tokens or more, on a CPU.
    /// There a core that has sequences to itself keeps their activations in its cache.
    pub(crate) fn middle(&self, lengths: impl Iterator<Item = usize>, least: usize) -> Option<usize> {
        self.ops.workers()?;
        let ends: Vec<usize> = lengths.scan(0, |end, len| Some(*end + len).inspect(|&next| *end = next)).collect();
        let smaller = ends.iter().map(|&end| end.min(ends[ends.len() - 1] - end));
        let (middle, tokens) = (1..).zip(smaller).max_by_key(|&(_, tokens)| tokens)?;
        (tokens >= least).then_some(middle)
    }

    /// Runs a whole pass inside the kernels' thread pool, which spares each op a hand-over.
    pub(crate) fn on_workers<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        match self.ops.workers() {
            Some(pool) => pool.install(work),
            None => work(),
        }
    }
}
