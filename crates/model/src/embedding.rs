//! From a batch's tokens to the input of the first layer, and to their positions.

use candle_core::{DType, Device, Tensor};

use crate::ops::Rotation;
use crate::rotary::Frequencies;
use crate::{Config, Result, Sequence, Weights};

pub(crate) struct Embedding {
    pub table: Tensor,
    places: Places,
}

enum Places {
    Rotary(Frequencies),
    /// A row for each position in the first text of a pair, then for each in the second, which follows `separator`.
    Learned {
        table: Vec<Vec<f32>>,
        separator: u32,
    },
}

impl Embedding {
    pub fn load(config: &Config, weights: &mut Weights, device: &Device) -> Result<Self> {
        let mut read = |name: &str, rows| weights.read(&format!("{name}.weight"), &[rows, config.hidden_size], device);
        if !config.is_encoder() {
            let table = read("model.embed_tokens", config.vocab_size)?;
            return Ok(Self { table, places: Places::Rotary(Frequencies::new(config)) });
        }
        let table = read("embeddings.word_embeddings", config.vocab_size)?.to_dtype(DType::F16)?;
        let positions = read("embeddings.position_embeddings", config.max_position_embeddings)?.to_dtype(DType::F32)?;
        let types = read("embeddings.token_type_embeddings", 2)?.to_dtype(DType::F32)?;
        let places = types.unsqueeze(1)?.broadcast_add(&positions)?.flatten_to(1)?.to_vec2()?;
        Ok(Self { table, places: Places::Learned { table: places, separator: config.separator() } })
    }

    pub fn embed(&self, batch: &[Sequence]) -> Result<(Tensor, Option<Rotation>)> {
        let device = self.table.device();
        let tokens = Tensor::from_iter(batch.iter().flat_map(|sequence| sequence.tokens).copied(), device)?;
        let embedded = self.table.index_select(&tokens, 0)?.to_dtype(DType::F32)?;
        match &self.places {
            Places::Rotary(frequencies) => {
                let positions = batch.iter().flat_map(|one| one.past()..one.past() + one.tokens.len());
                Ok((embedded, Some(frequencies.rotation(&positions.collect::<Vec<_>>(), device)?)))
            }
            Places::Learned { table, separator } => {
                let second = table.len() / 2;
                let rows = batch.iter().flat_map(|Sequence { tokens, .. }| {
                    let first = tokens.iter().take_while(|&token| token != separator).count();
                    (0..tokens.len()).map(move |place| place + if place > first { second } else { 0 })
                });
                // candle would wake a pool of its own for this sum, whose spinning takes the kernels' cores.
                let mut sums = embedded.flatten_all()?.to_vec1::<f32>()?;
                for (sums, row) in sums.chunks_mut(table[0].len()).zip(rows) {
                    sums.iter_mut().zip(&table[row]).for_each(|(sum, place)| *sum += place);
                }
                Ok((Tensor::from_vec(sums, embedded.shape(), device)?, None))
            }
        }
    }
}
