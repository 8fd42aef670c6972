//! The decoder: packed batches in, hidden states or logits out.
//! It also runs BERT encoders, which have no cache and no logits.

use std::sync::Arc;

use candle_core::Tensor;

use crate::embedding::Embedding;
use crate::error::{Error, Result};
use crate::layer::{Layer, Pass};
use crate::norm::Norm;
use crate::ops::{LayerCache, Matrix, Ops, Span};
use crate::{Adapter, Config, Lora, Weights};

/// Fewer tokens than this would wait on the weights.
const LEAST_PART: usize = 96;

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
    layers: Vec<Layer>,
    /// For each layer, the checksum of the weights up to and including it.
    checksums: Vec<u32>,
    head: Option<Box<dyn Matrix>>,
}

impl Decoder {
    /// Loads the first `depth` layers, or with `None` all of them and the output head.
    pub fn load(config: Config, weights: Weights, ops: Arc<dyn Ops>, depth: Option<usize>) -> Result<Self> {
        Self::load_merged(config, weights, ops, depth, None)
    }

    /// As [`Self::load`], with an adapter added into the weights, where it costs nothing to run.
    pub fn load_merged(
        config: Config,
        mut weights: Weights,
        ops: Arc<dyn Ops>,
        depth: Option<usize>,
        merged: Option<&Lora>,
    ) -> Result<Self> {
        merged.map_or(Ok(()), |lora| lora.check(&config))?;
        let count = depth.unwrap_or(config.num_hidden_layers);
        if !(1..=config.num_hidden_layers).contains(&count) {
            return Err(Error::Input(format!("{count} layers asked of a backbone with {}", config.num_hidden_layers)));
        }
        let (device, table) = (ops.device(), [config.vocab_size, config.hidden_size]);
        let embedding = Embedding::load(&config, &mut weights, device)?;
        let last = format!("encoder.layer.{}.output.LayerNorm", config.num_hidden_layers - 1);
        let final_norm =
            Norm::load(if config.is_encoder() { &last } else { "model.norm" }, &config, &mut weights, device)?;
        let (mut layers, mut checksums) = (Vec::new(), Vec::new());
        for index in 0..count {
            layers.push(Layer::load(index, &config, &mut weights, &*ops, merged)?);
            checksums.push(weights.checksum());
        }
        let head = match depth {
            Some(_) => None,
            None if config.is_encoder() => return Err(Error::Input("a BERT encoder cannot write".into())),
            None if config.tie_word_embeddings => Some(ops.frozen(&embedding.table, None)?),
            None => Some(ops.frozen(&weights.read("lm_head.weight", &table, device)?, None)?),
        };
        Ok(Self { config, ops, embedding, final_norm, layers, checksums, head })
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    pub fn ops(&self) -> &dyn Ops {
        &*self.ops
    }

    /// How many layers are loaded.
    pub fn depth(&self) -> usize {
        self.layers.len()
    }

    /// The CRC-32 of the weights that a pass through `depth` layers uses.
    pub fn checksum(&self, depth: usize) -> Result<u32> {
        Ok(self.checksums[self.layers_to(depth)?.len() - 1])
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
        self.head()?;
        let layers = self.layers.iter().map(|_| Ok(self.ops.cache(self.config.heads(), capacity)?));
        Ok(KvCache { layers: layers.collect::<Result<_>>()?, len: 0, capacity })
    }

    pub fn copy_cache(&self, cache: &KvCache) -> Result<KvCache> {
        let layers = cache.layers.iter().map(|layer| Ok(self.ops.copy_cache(layer)?));
        Ok(KvCache { layers: layers.collect::<Result<_>>()?, ..*cache })
    }

    /// Runs `depth` layers and the final norm. The result has a row for each token, sequence after sequence.
    pub fn forward(&self, batch: &mut [Sequence], adapter: Option<&Adapter>, depth: usize) -> Result<Tensor> {
        self.on_workers(|| {
            if let Some(middle) = self.middle(batch.iter().map(|sequence| sequence.tokens.len()), LEAST_PART) {
                let (first, second) = batch.split_at_mut(middle);
                let halves =
                    rayon::join(|| self.forward(first, adapter, depth), || self.forward(second, adapter, depth));
                return Ok(Tensor::cat(&[halves.0?, halves.1?], 0)?);
            }
            let (pass, mut hidden) = self.begin(batch, adapter)?;
            for (index, layer) in self.layers_to(depth)?.iter().enumerate() {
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
        self.on_workers(|| Ok(self.head()?.apply(hidden, None)?))
    }

    pub fn logits_backward(&self, d_logits: &Tensor) -> Result<Tensor> {
        self.on_workers(|| Ok(self.head()?.apply_transposed(d_logits, None)?))
    }

    fn head(&self) -> Result<&dyn Matrix> {
        self.head.as_deref().ok_or_else(|| Error::Input("the decoder was loaded without its output head".into()))
    }

    pub(crate) fn layers_to(&self, depth: usize) -> Result<&[Layer]> {
        let layers = self.layers.get(..depth).filter(|layers| !layers.is_empty());
        layers.ok_or_else(|| Error::Input(format!("{depth} layers asked, {} loaded", self.depth())))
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
