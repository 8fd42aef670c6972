//! An adapter in the form that runs: the factors of projections that share an input are joined into one pair.

use std::ops::Range;

use candle_core::{DType, Result, Tensor};

use crate::layer::Site;
use crate::ops::{Matrix, Ops};
use crate::{Config, Lora, Tensors};

pub struct Adapter {
    layers: Vec<[Option<LowRank>; Site::ALL.len()]>,
}

impl Adapter {
    pub(crate) fn new(ops: &dyn Ops, config: &Config, lora: &Lora) -> Result<Self> {
        let layer = |index| -> Result<_> {
            let [a, b, c, d] = Site::ALL.map(|site| LowRank::new(ops, config, lora, index, site));
            Ok([a?, b?, c?, d?])
        };
        Ok(Self { layers: (0..config.num_hidden_layers).map(layer).collect::<Result<_>>()? })
    }

    /// No gradient is needed below this layer.
    pub(crate) fn lowest_layer(&self) -> usize {
        self.layers.iter().take_while(|sites| sites.iter().all(Option::is_none)).count()
    }

    pub(crate) fn at(&self, layer: usize, site: Site) -> Option<&LowRank> {
        self.layers[layer][site as usize].as_ref()
    }
}

/// Adds `x · downᵀ · upᵀ` to a projection. `down` stacks the A factors; `up` has the scaled B factors on its diagonal.
pub(crate) struct LowRank {
    pub down: Box<dyn Matrix>,
    pub up: Box<dyn Matrix>,
    rank: usize,
    scale: f64,
    blocks: Vec<Block>,
}

struct Block {
    factors: [String; 2],
    outputs: Range<usize>,
}

impl LowRank {
    fn new(ops: &dyn Ops, config: &Config, lora: &Lora, layer: usize, site: Site) -> Result<Option<Self>> {
        let (mut blocks, mut width) = (Vec::new(), 0);
        for target in site.targets(config) {
            let (factors, [outputs, _]) = (target.factors(layer), target.shape(config));
            if lora.tensors.contains_key(&factors[0]) {
                blocks.push(Block { factors, outputs: width..width + outputs });
            }
            width += outputs;
        }
        if blocks.is_empty() {
            return Ok(None);
        }
        let scale = lora.config.scale();
        let factor = |name: &String| lora.tensors[name].to_device(ops.device())?.to_dtype(DType::F32);
        let (mut downs, mut ups) = (Vec::new(), Vec::new());
        for Block { factors: [a, b], outputs } in &blocks {
            downs.push(factor(a)?);
            ups.push((factor(b)? * scale)?.pad_with_zeros(0, outputs.start, width - outputs.end)?);
        }
        let (down, up) = (ops.matrix(&Tensor::cat(&downs, 0)?)?, ops.matrix(&Tensor::cat(&ups, 1)?)?);
        Ok(Some(Self { down, up, rank: lora.config.r, scale, blocks }))
    }

    /// Files the gradients of `down` and of `upᵀ` under the names of the factors that they are made of.
    pub fn split_gradients(&self, down: &Tensor, up_transposed: &Tensor, into: &mut Tensors) -> Result<()> {
        for (index, Block { factors: [a, b], outputs }) in self.blocks.iter().enumerate() {
            let ranks = |joined: &Tensor| joined.narrow(0, index * self.rank, self.rank);
            into.insert(a.clone(), ranks(down)?);
            into.insert(b.clone(), (ranks(up_transposed)?.narrow(1, outputs.start, outputs.len())?.t()? * self.scale)?);
        }
        Ok(())
    }
}
