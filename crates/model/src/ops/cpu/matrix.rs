//! A weight that is packed once, in bf16 or in 8 bits, and its products.

use std::sync::OnceLock;

use candle_core::{DType, Result, Tensor, bail};
use half::bf16;

use super::pack::{Left, PANEL, Right};
use super::rows::{Rows, map};
use super::{Kernel, compute, gemm, read};
use crate::ops::Matrix;

pub struct PackedMatrix {
    kernel: Kernel,
    forward: Right,
    bias: Vec<[f32; PANEL]>,
    /// Only training needs it.
    transposed: OnceLock<Right>,
}

impl PackedMatrix {
    pub fn new(kernel: Kernel, weight: &Tensor, bias: Option<&Tensor>, quantized: bool) -> Result<Self> {
        let forward = match quantized {
            true => read(&[&weight.to_dtype(DType::F32)?], |m| Right::quantized(kernel, m[0]))?,
            false => read::<bf16, _>(&[&weight.to_dtype(DType::BF16)?], |m| Right::from_weight(m[0]))?,
        };
        let mut bias: Vec<f32> = bias.map_or(Ok(Vec::new()), |bias| bias.to_dtype(DType::F32)?.to_vec1())?;
        bias.resize(bias.len().next_multiple_of(PANEL), 0.0);
        Ok(Self { kernel, forward, bias: bias.as_chunks().0.to_vec(), transposed: OnceLock::new() })
    }

    fn left(&self, x: Rows) -> Left {
        if self.forward.steps.is_empty() { Left::in_parallel(self.kernel, x) } else { Left::quantized(self.kernel, x) }
    }

    fn product(&self, x: &Tensor, right: &Right, bias: &[[f32; PANEL]], add: Option<&Tensor>) -> Result<Tensor> {
        let (rows, depth) = x.dims2()?;
        if depth != right.depth() || add.is_some_and(|add| add.dims() != [rows, right.columns()]) {
            bail!("cannot multiply {:?} by [{}, {}] and add {add:?}", x.dims(), right.depth(), right.columns());
        }
        let inputs: Vec<_> = std::iter::once(x).chain(add).collect();
        compute(rows, &inputs, |m| gemm::multiply(&self.left(m[0]), right, bias, m.get(1).copied()))
    }

    fn transpose(&self) -> Right {
        if self.forward.steps.is_empty() {
            return self.forward.transposed();
        }
        // The identity is quantized without loss, so its product is the transposed weight.
        let depth = self.forward.depth();
        let identity = map(self.kernel, depth, depth, |index, row| row[index] = 1.0);
        let weight = gemm::multiply(&self.left(Rows::new(&identity, depth)), &self.forward, &[], None);
        Right::quantized(self.kernel, Rows::new(&weight, self.forward.columns()))
    }
}

impl Matrix for PackedMatrix {
    fn apply(&self, x: &Tensor, add: Option<&Tensor>) -> Result<Tensor> {
        self.product(x, &self.forward, &self.bias, add)
    }

    fn apply_transposed(&self, dy: &Tensor, add: Option<&Tensor>) -> Result<Tensor> {
        // It is made outside the lock: a thread that waits for its helpers takes up other work, which can come here too.
        let transposed = self.transposed.get().unwrap_or_else(|| {
            let made = self.transpose();
            self.transposed.get_or_init(|| made)
        });
        self.product(dy, transposed, &[], add)
    }
}
