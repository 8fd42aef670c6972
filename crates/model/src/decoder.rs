//! The decoder: packed batches in, hidden states or logits out, and the way back for training.

use std::sync::Arc;

use candle_core::{DType, Tensor};
use rayon::prelude::*;

use crate::error::{Error, Result};
use crate::layer::{Activations, Layer, Pass};
use crate::ops::{LayerCache, Matrix, Ops, Rotation, Span};
use crate::rotary::Frequencies;
use crate::{Adapter, Config, Lora, Tensors, Weights};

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
    fn past(&self) -> usize {
        self.cache.as_ref().map_or(0, |cache| cache.len)
    }
}

/// What a training pass keeps for its backward.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Deserialize, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Recording {
    #[default]
    Everything,
    /// Activation checkpointing: each layer runs again in the backward, and a pass holds about a tenth as much.
    LayerInputs,
}

enum Recorded {
    Everything(Box<Activations>),
    Input(Tensor),
}

/// A recorded pass.
pub struct Tape<'a> {
    pass: Pass<'a>,
    lengths: Vec<usize>,
    /// Each recorded layer, after its index.
    layers: Vec<(usize, Recorded)>,
    before_norm: Tensor,
}

impl Tape<'_> {
    /// As if only the sequences marked in `keep` had been recorded, so that the backward spends nothing on the others.
    pub fn retain(&mut self, keep: &[bool]) -> Result<()> {
        let starts = self.lengths.iter().scan(0, |end, &len| Some((std::mem::replace(end, *end + len), len)));
        let kept: Vec<_> = starts.zip(keep).filter_map(|(rows, &keep)| keep.then_some(rows)).collect();
        if kept.len() == self.lengths.len() {
            return Ok(());
        }
        let rows = |matrix: &Tensor| -> Result<Tensor> {
            let parts = kept.iter().map(|&(start, len)| Ok(matrix.narrow(0, start, len)?));
            Ok(Tensor::cat(&parts.collect::<Result<Vec<_>>>()?, 0)?)
        };
        self.layers.par_iter_mut().try_for_each(|(_, layer)| -> Result<()> {
            match layer {
                Recorded::Everything(activations) => **activations = activations.map(rows)?,
                Recorded::Input(input) => *input = rows(input)?,
            }
            Ok(())
        })?;
        let Rotation { cos, sin } = &self.pass.rotation;
        self.pass.rotation = Rotation { cos: rows(cos)?, sin: rows(sin)? };
        (self.before_norm, self.lengths) = (rows(&self.before_norm)?, kept.iter().map(|&(_, len)| len).collect());
        Ok(())
    }
}

pub struct Decoder {
    config: Config,
    ops: Arc<dyn Ops>,
    frequencies: Frequencies,
    embedding: Tensor,
    final_norm: Tensor,
    layers: Vec<Layer>,
    /// For each layer, the checksum of the weights up to and including it.
    checksums: Vec<u32>,
    head: Option<Box<dyn Matrix>>,
}

impl Decoder {
    /// Loads the first `depth` layers, or with `None` all of them and the output head.
    pub fn load(config: Config, mut weights: Weights, ops: Arc<dyn Ops>, depth: Option<usize>) -> Result<Self> {
        let count = depth.unwrap_or(config.num_hidden_layers);
        if !(1..=config.num_hidden_layers).contains(&count) {
            return Err(Error::Input(format!("{count} layers asked of a backbone with {}", config.num_hidden_layers)));
        }
        let (device, table) = (ops.device(), [config.vocab_size, config.hidden_size]);
        let embedding = weights.read("model.embed_tokens.weight", &table, device)?;
        let final_norm = weights.read("model.norm.weight", &table[1..], device)?.to_dtype(DType::F32)?.unsqueeze(0)?;
        let (mut layers, mut checksums) = (Vec::new(), Vec::new());
        for index in 0..count {
            layers.push(Layer::load(index, &config, &mut weights, &*ops)?);
            checksums.push(weights.checksum());
        }
        let head = match depth {
            Some(_) => None,
            None if config.tie_word_embeddings => Some(ops.matrix(&embedding)?),
            None => Some(ops.matrix(&weights.read("lm_head.weight", &table, device)?)?),
        };
        Ok(Self { frequencies: Frequencies::new(&config), config, ops, embedding, final_norm, layers, checksums, head })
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
            Ok(self.ops.rms_norm(&hidden, &self.final_norm, pass.eps)?)
        })
    }

    /// As [`Self::forward`], keeping what [`Self::backward`] needs.
    pub fn record<'a>(
        &'a self,
        batch: &[&[u32]],
        adapter: &'a Adapter,
        depth: usize,
        recording: Recording,
    ) -> Result<(Tensor, Tape<'a>)> {
        self.on_workers(|| {
            let sequences: Vec<Sequence> = batch.iter().map(|&tokens| tokens.into()).collect();
            let (pass, mut hidden) = self.begin(&sequences, Some(adapter))?;
            let lengths: Vec<usize> = batch.iter().map(|tokens| tokens.len()).collect();
            let mut layers = Vec::new();
            for (index, layer) in self.layers_to(depth)?.iter().enumerate() {
                let (output, activations) = layer.forward(&pass, hidden.clone(), &mut Span::uncached(&lengths))?;
                let recorded = match recording {
                    Recording::Everything => Recorded::Everything(Box::new(activations)),
                    Recording::LayerInputs => Recorded::Input(hidden),
                };
                layers.extend((index >= adapter.lowest_layer()).then_some((index, recorded)));
                hidden = output;
            }
            let output = self.ops.rms_norm(&hidden, &self.final_norm, pass.eps)?;
            Ok((output, Tape { pass, lengths, layers, before_norm: hidden }))
        })
    }

    /// The gradients of the adapter's tensors, given the gradient of the recorded pass's result.
    pub fn backward(&self, tape: Tape, d_hidden: &Tensor) -> Result<Tensors> {
        let Tape { pass, lengths, layers, before_norm } = tape;
        self.on_workers(|| {
            let mut gradients = Tensors::new();
            let mut d = self.ops.rms_norm_backward(&before_norm, &self.final_norm, pass.eps, d_hidden, None)?;
            for (index, recorded) in layers.into_iter().rev() {
                let layer = &self.layers[index];
                let activations = match recorded {
                    Recorded::Everything(activations) => *activations,
                    Recorded::Input(input) => layer.forward(&pass, input, &mut Span::uncached(&lengths))?.1,
                };
                d = layer.backward(&pass, &activations, &lengths, &d, &mut gradients)?;
            }
            Ok(gradients)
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

    fn layers_to(&self, depth: usize) -> Result<&[Layer]> {
        let layers = self.layers.get(..depth).filter(|layers| !layers.is_empty());
        layers.ok_or_else(|| Error::Input(format!("{depth} layers asked, {} loaded", self.depth())))
    }

    /// Checks the batch and embeds its tokens.
    fn begin<'a>(&'a self, batch: &[Sequence], adapter: Option<&'a Adapter>) -> Result<(Pass<'a>, Tensor)> {
        let (mut tokens, mut positions) = (Vec::new(), Vec::new());
        for sequence in batch {
            let context = self.config.max_position_embeddings;
            let room = sequence.cache.as_ref().map_or(context, |cache| cache.capacity.min(context));
            let end = sequence.past() + sequence.tokens.len();
            if sequence.tokens.is_empty() || end > room {
                return Err(Error::Input(format!("a sequence needs 1 to {room} tokens, and one has {end}")));
            }
            tokens.extend_from_slice(sequence.tokens);
            positions.extend(sequence.past()..end);
        }
        if tokens.iter().max().is_none_or(|&id| id as usize >= self.config.vocab_size) {
            return Err(Error::Input("the batch is empty or has a token beyond the vocabulary".into()));
        }
        let device = self.ops.device();
        let embedded = self.embedding.index_select(&Tensor::new(tokens, device)?, 0)?.to_dtype(DType::F32)?;
        let rotation = self.frequencies.rotation(&positions, device)?;
        let pass =
            Pass { ops: self.ops(), heads: self.config.heads(), eps: self.config.rms_norm_eps, rotation, adapter };
        Ok((pass, embedded))
    }

    /// Runs a whole pass inside the kernels' thread pool, which spares each op a hand-over.
    fn on_workers<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        match self.ops.workers() {
            Some(pool) => pool.install(work),
            None => work(),
        }
    }
}
