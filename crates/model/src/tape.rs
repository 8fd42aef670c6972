//! A pass that is recorded for training, and the way back through it.

use candle_core::Tensor;
use rayon::prelude::*;

use crate::error::Result;
use crate::layer::{Activations, Pass};
use crate::ops::{Rotation, Span};
use crate::{Adapter, Decoder, Sequence, Tensors};

/// Each part of a batch has gradients of its own, which fewer tokens would not repay.
const LEAST_PART: usize = 320;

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
pub struct Tape<'a>(Vec<Part<'a>>);

/// Successive sequences that went through the layers together.
struct Part<'a> {
    pass: Pass<'a>,
    lengths: Vec<usize>,
    /// Each recorded layer, after its index.
    layers: Vec<(usize, Recorded)>,
    before_norm: Tensor,
}

impl Tape<'_> {
    /// As if only the sequences marked in `keep` had been recorded, so that the backward spends nothing on the others.
    pub fn retain(&mut self, mut keep: &[bool]) -> Result<()> {
        let mut marked = Vec::new();
        for part in self.0.drain(..) {
            let own = keep.split_off(..part.lengths.len()).expect("each sequence has a mark");
            marked.extend(own.contains(&true).then_some((part, own)));
        }
        self.0 = marked.into_iter().map(|(mut part, keep)| part.retain(keep).map(|()| part)).collect::<Result<_>>()?;
        Ok(())
    }
}

impl Part<'_> {
    fn retain(&mut self, keep: &[bool]) -> Result<()> {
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
        if let Some(Rotation { cos, sin }) = &mut self.pass.rotation {
            (*cos, *sin) = (rows(cos)?, rows(sin)?);
        }
        (self.before_norm, self.lengths) = (rows(&self.before_norm)?, kept.iter().map(|&(_, len)| len).collect());
        Ok(())
    }
}

impl Decoder {
    /// As [`Self::forward`], keeping what [`Self::backward`] needs.
    pub fn record<'a>(
        &'a self,
        batch: &[&[u32]],
        adapter: &'a Adapter,
        depth: usize,
        recording: Recording,
    ) -> Result<(Tensor, Tape<'a>)> {
        let run = self.layers_to(depth)?;
        self.on_workers(|| {
            let lengths: Vec<usize> = batch.iter().map(|tokens| tokens.len()).collect();
            if let Some(middle) = self.middle(lengths.iter().copied(), LEAST_PART) {
                let record = |half| self.record(half, adapter, depth, recording);
                let (first, second) = rayon::join(|| record(&batch[..middle]), || record(&batch[middle..]));
                let ((first, mut tape), (second, Tape(parts))) = (first?, second?);
                tape.0.extend(parts);
                return Ok((Tensor::cat(&[first, second], 0)?, tape));
            }
            let sequences: Vec<Sequence> = batch.iter().map(|&tokens| tokens.into()).collect();
            let (pass, mut hidden) = self.begin(&sequences, Some(adapter))?;
            let mut layers = Vec::new();
            for (index, layer) in run.iter().enumerate() {
                let (output, activations) = layer.forward(&pass, hidden.clone(), &mut Span::uncached(&lengths))?;
                let recorded = match recording {
                    Recording::Everything => Recorded::Everything(Box::new(activations)),
                    Recording::LayerInputs => Recorded::Input(hidden),
                };
                layers.extend((index >= adapter.lowest_layer()).then_some((index, recorded)));
                hidden = output;
            }
            let output = self.final_norm.apply(&pass, &hidden)?;
            Ok((output, Tape(vec![Part { pass, lengths, layers, before_norm: hidden }])))
        })
    }

    /// The gradients of the adapter's tensors, given the gradient of the recorded pass's result.
    pub fn backward(&self, Tape(mut parts): Tape, d_hidden: &Tensor) -> Result<Tensors> {
        self.on_workers(|| {
            if parts.len() < 2 {
                return parts.pop().map_or(Ok(Tensors::new()), |part| self.part_backward(part, d_hidden));
            }
            let later = parts.split_off(parts.len() / 2);
            let rows: usize = parts.iter().flat_map(|part| &part.lengths).sum();
            let (first, second) = rayon::join(
                || self.backward(Tape(parts), &d_hidden.narrow(0, 0, rows)?),
                || self.backward(Tape(later), &d_hidden.narrow(0, rows, d_hidden.dim(0)? - rows)?),
            );
            let (first, second) = (first?, second?);
            first.into_par_iter().map(|(name, one)| Ok((name.clone(), (one + &second[&name])?))).collect()
        })
    }

    fn part_backward(&self, Part { pass, lengths, layers, before_norm }: Part, d_hidden: &Tensor) -> Result<Tensors> {
        let mut gradients = Tensors::new();
        let mut d = self.final_norm.backward(&pass, &before_norm, d_hidden, None)?;
        for (index, recorded) in layers.into_iter().rev() {
            let layer = self.layers_to(index + 1)?[index];
            let activations = match recorded {
                Recorded::Everything(activations) => *activations,
                Recorded::Input(input) => layer.forward(&pass, input, &mut Span::uncached(&lengths))?.1,
            };
            d = layer.backward(&pass, &activations, &lengths, &d, &mut gradients)?;
        }
        Ok(gradients)
    }
}
