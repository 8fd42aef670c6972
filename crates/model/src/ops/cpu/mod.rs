//! The tuned CPU ops: unwraps tensors, runs the kernels and wraps the results.
#![allow(unsafe_code)]

#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod amx;
mod attention;
mod gemm;
mod int8;
mod kernel;
mod lanes;
mod math;
mod matrix;
mod pack;
mod pages;
mod rows;
mod rowwise;
mod tile;

use std::sync::Arc;

use candle_core::{Device, Result, Storage, Tensor, WithDType, bail};

use super::{Heads, LayerCache, Matrix, Ops, Rotation, Span};
use attention::Sequence;
pub use kernel::Kernel;
use matrix::PackedMatrix;
use pack::{Left, Right};
use pages::{HeadCache, PAGE_TOKENS};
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
        Ok(Box::new(PackedMatrix::new(self.kernel, weight, None, false)?))
    }

    fn frozen(&self, weight: &Tensor, bias: Option<&Tensor>) -> Result<Box<dyn Matrix>> {
        Ok(Box::new(PackedMatrix::new(self.kernel, weight, bias, self.kernel.quantizes())?))
    }

    fn outer(&self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        let kernel = self.kernel;
        compute(a.dim(1)?, &[a, b], |m| {
            gemm::multiply(&Left::transposing(kernel, m[0]), &Right::in_parallel(kernel, m[1]), &[], None)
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

    fn layer_norm(&self, x: &Tensor, affine: &Tensor, eps: f32) -> Result<Tensor> {
        compute(x.dim(0)?, &[x, affine], |m| rowwise::layer_norm(self.kernel, m[0], m[1], eps))
    }

    fn layer_norm_backward(&self, x: &Tensor, affine: &Tensor, eps: f32, dy: [&Tensor; 2]) -> Result<Tensor> {
        compute(x.dim(0)?, &[x, affine, dy[0], dy[1]], |m| {
            rowwise::layer_norm_backward(self.kernel, m[0], m[1], eps, [m[2], m[3]])
        })
    }

    fn gelu(&self, x: &Tensor) -> Result<Tensor> {
        compute(x.dim(0)?, &[x], |m| rowwise::gelu(self.kernel, m[0]))
    }

    fn gelu_backward(&self, x: &Tensor, dy: &Tensor) -> Result<Tensor> {
        compute(x.dim(0)?, &[x, dy], |m| rowwise::gelu_backward(self.kernel, m[0], m[1]))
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
        Ok(LayerCache(Box::new(vec![HeadCache::new(capacity.min(PAGE_TOKENS)); heads.keys])))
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
                    *scratch = vec![HeadCache::new(span.len); heads.keys];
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
