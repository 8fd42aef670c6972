//! The tuned CPU ops: unwraps tensors, runs the kernels and wraps the results.
#![allow(unsafe_code)]

#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod amx;
mod attention;
mod gemm;
mod kernel;
mod lanes;
mod math;
mod pack;
mod rows;
mod rowwise;
mod tile;

use std::sync::{Arc, OnceLock};

use candle_core::{DType, Device, Result, Storage, Tensor, WithDType, bail};
use half::bf16;

use super::{Heads, LayerCache, Matrix, Ops, Rotation, Span};
use attention::{HeadCache, Sequence};
pub use kernel::Kernel;
use pack::{Left, Right};
use rows::Rows;

struct CpuOps {
    kernel: Kernel,
    /// Apart from rayon's global pool, so that other work never waits for a whole pass.
    workers: rayon::ThreadPool,
}

impl Kernel {
    pub fn ops(self) -> crate::Result<Arc<dyn Ops>> {
        let builder = rayon::ThreadPoolBuilder::new().thread_name(|index| format!("edic-kernel-{index}"));
        let workers = builder.build().map_err(|e| crate::Error::Device(e.to_string()))?;
        Ok(Arc::new(CpuOps { kernel: self, workers }))
    }
}

/// Calls `work` with the elements of each matrix.
fn read<T: WithDType, R>(tensors: &[&Tensor], work: impl FnOnce(&[Rows<T>]) -> R) -> Result<R> {
    let tensors = tensors.iter().map(|tensor| tensor.contiguous()).collect::<Result<Vec<_>>>()?;
    let guards: Vec<_> = tensors.iter().map(Tensor::storage_and_layout).collect();
    let mut matrices = Vec::new();
    for (storage, layout) in &guards {
        let Storage::Cpu(storage) = &**storage else { bail!("the CPU kernels got a tensor on another device") };
        let (count, width) = layout.shape().dims2()?;
        matrices.push(Rows::new(&storage.as_slice()?[layout.start_offset()..][..count * width], width));
    }
    Ok(work(&matrices))
}

/// A matrix of `rows` rows that `work` computes from `inputs`.
fn compute(rows: usize, inputs: &[&Tensor], work: impl FnOnce(&[Rows]) -> Vec<f32>) -> Result<Tensor> {
    Tensor::from_vec(read(inputs, work)?, (rows, ()), &Device::Cpu)
}

struct PackedMatrix {
    kernel: Kernel,
    forward: Right,
    /// Only training needs it.
    transposed: OnceLock<Right>,
}

impl PackedMatrix {
    fn product(&self, x: &Tensor, right: &Right, add: Option<&Tensor>) -> Result<Tensor> {
        let (rows, depth) = x.dims2()?;
        if depth != right.depth() || add.is_some_and(|add| add.dims() != [rows, right.columns()]) {
            bail!("cannot multiply {:?} by [{}, {}] and add {add:?}", x.dims(), right.depth(), right.columns());
        }
        let inputs: Vec<_> = std::iter::once(x).chain(add).collect();
        compute(rows, &inputs, |m| gemm::multiply(&Left::in_parallel(self.kernel, m[0]), right, m.get(1).copied()))
    }
}

impl Matrix for PackedMatrix {
    fn apply(&self, x: &Tensor, add: Option<&Tensor>) -> Result<Tensor> {
        self.product(x, &self.forward, add)
    }

    fn apply_transposed(&self, dy: &Tensor, add: Option<&Tensor>) -> Result<Tensor> {
        self.product(dy, self.transposed.get_or_init(|| self.forward.transposed()), add)
    }
}

impl Ops for CpuOps {
    fn device(&self) -> &Device {
        &Device::Cpu
    }

    fn kernel(&self) -> &'static str {
        self.kernel.name()
    }

    fn workers(&self) -> Option<&rayon::ThreadPool> {
        Some(&self.workers)
    }

    fn matrix(&self, weight: &Tensor) -> Result<Box<dyn Matrix>> {
        let forward = read::<bf16, _>(&[&weight.to_dtype(DType::BF16)?], |m| Right::from_weight(m[0]))?;
        Ok(Box::new(PackedMatrix { kernel: self.kernel, forward, transposed: OnceLock::new() }))
    }

    fn outer(&self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        let kernel = self.kernel;
        compute(a.dim(1)?, &[a, b], |m| {
            gemm::multiply(&Left::transposing(kernel, m[0]), &Right::in_parallel(kernel, m[1]), None)
        })
    }

    fn rms_norm(&self, x: &Tensor, weight: &Tensor, eps: f32) -> Result<Tensor> {
        compute(x.dim(0)?, &[x, weight], |m| rowwise::rms_norm(self.kernel, m[0], m[1], eps))
    }

    fn rms_norm_backward(
        &self,
        x: &Tensor,
        weight: &Tensor,
        eps: f32,
        dy: &Tensor,
        add: Option<&Tensor>,
    ) -> Result<Tensor> {
        let inputs: Vec<_> = [x, weight, dy].into_iter().chain(add).collect();
        compute(x.dim(0)?, &inputs, |m| rowwise::rms_norm_backward(self.kernel, m[0], m[1], eps, m[2], m.get(3)))
    }

    fn swiglu(&self, gate_up: &Tensor) -> Result<Tensor> {
        compute(gate_up.dim(0)?, &[gate_up], |m| rowwise::swiglu(self.kernel, m[0]))
    }

    fn swiglu_backward(&self, gate_up: &Tensor, dy: &Tensor) -> Result<Tensor> {
        compute(dy.dim(0)?, &[gate_up, dy], |m| rowwise::swiglu_backward(self.kernel, m[0], m[1]))
    }

    fn rotate(&self, qkv: &Tensor, heads: Heads, Rotation { cos, sin }: &Rotation) -> Result<Tensor> {
        compute(qkv.dim(0)?, &[qkv, cos, sin], |m| rowwise::rotate(self.kernel, m[0], heads, m[1], m[2]))
    }

    fn cache(&self, heads: Heads, capacity: usize) -> Result<LayerCache> {
        Ok(LayerCache(Box::new(HeadCache::for_layer(heads, capacity))))
    }

    fn copy_cache(&self, cache: &LayerCache) -> Result<LayerCache> {
        Ok(LayerCache(Box::new(cache.view::<Vec<HeadCache>>()?.clone())))
    }

    fn attention(&self, qkv: &Tensor, heads: Heads, spans: &mut [Span]) -> Result<Tensor> {
        let mut scratch: Vec<Vec<HeadCache>> = spans.iter().map(|_| Vec::new()).collect();
        let mut sequences = Vec::new();
        for (span, scratch) in spans.iter_mut().zip(&mut scratch) {
            let cache = match &mut span.cache {
                Some(cache) => cache.get()?,
                None => {
                    *scratch = HeadCache::for_layer(heads, span.len);
                    scratch
                }
            };
            sequences.push(Sequence { len: span.len, past: span.past, cache });
        }
        compute(qkv.dim(0)?, &[qkv], |m| attention::forward(self.kernel, m[0], heads, &mut sequences))
    }

    fn attention_backward(&self, qkv: &Tensor, heads: Heads, lengths: &[usize], dy: &Tensor) -> Result<Tensor> {
        compute(qkv.dim(0)?, &[qkv, dy], |m| attention::backward(self.kernel, m[0], heads, lengths, m[1]))
    }
}
