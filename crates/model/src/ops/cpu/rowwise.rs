//! The fused ops that treat each token alone: norm, SwiGLU and rotary, with their backwards.

use super::Kernel;
use super::math::{dot, sigmoid};
use super::rows::{Rows, map};
use crate::ops::Heads;

#[inline(always)]
fn inverse_rms(x: &[f32], eps: f32) -> f32 {
    (dot(x, x) / x.len() as f32 + eps).sqrt().recip()
}

pub fn rms_norm(kernel: Kernel, x: Rows, weight: Rows, eps: f32) -> Vec<f32> {
    let normed = weight.count * weight.width;
    map(
        kernel,
        x.count,
        x.width,
        #[inline(always)]
        |token, out| {
            let x = x.row(token);
            for (run, (out, x)) in out[..normed].chunks_mut(weight.width).zip(x.chunks(weight.width)).enumerate() {
                let scale = inverse_rms(x, eps);
                for ((out, x), weight) in out.iter_mut().zip(x).zip(weight.row(run)) {
                    *out = x * scale * weight;
                }
            }
            out[normed..].copy_from_slice(&x[normed..]);
        },
    )
}

pub fn rms_norm_backward(kernel: Kernel, x: Rows, weight: Rows, eps: f32, dy: Rows, add: Option<&Rows>) -> Vec<f32> {
    map(
        kernel,
        x.count,
        x.width,
        #[inline(always)]
        |token, out| {
            out.copy_from_slice(dy.row(token));
            let runs = out.chunks_mut(weight.width).zip(x.row(token).chunks(weight.width));
            for (run, (d, x)) in runs.take(weight.count).enumerate() {
                for (d, weight) in d.iter_mut().zip(weight.row(run)) {
                    *d *= weight;
                }
                let scale = inverse_rms(x, eps);
                let along = dot(d, x) * scale * scale / x.len() as f32;
                for (d, x) in d.iter_mut().zip(x) {
                    *d = (*d - x * along) * scale;
                }
            }
            for (out, add) in out.iter_mut().zip(add.map_or(&[][..], |add| add.row(token))) {
                *out += add;
            }
        },
    )
}

pub fn swiglu(kernel: Kernel, gate_up: Rows) -> Vec<f32> {
    map(
        kernel,
        gate_up.count,
        gate_up.width / 2,
        #[inline(always)]
        |token, out| {
            let (gate, up) = gate_up.row(token).split_at(out.len());
            for ((out, &gate), up) in out.iter_mut().zip(gate).zip(up) {
                *out = gate * sigmoid(gate) * up;
            }
        },
    )
}

pub fn swiglu_backward(kernel: Kernel, gate_up: Rows, dy: Rows) -> Vec<f32> {
    map(
        kernel,
        gate_up.count,
        gate_up.width,
        #[inline(always)]
        |token, out| {
            let (d_gate, d_up) = out.split_at_mut(dy.width);
            let (gate, up) = gate_up.row(token).split_at(dy.width);
            for ((d_gate, d_up), ((&gate, up), dy)) in
                d_gate.iter_mut().zip(d_up).zip(gate.iter().zip(up).zip(dy.row(token)))
            {
                let open = sigmoid(gate);
                *d_gate = dy * up * open * (1.0 + gate * (1.0 - open));
                *d_up = dy * gate * open;
            }
        },
    )
}

pub fn rotate(kernel: Kernel, qkv: Rows, heads: Heads, cos: Rows, sin: Rows) -> Vec<f32> {
    map(
        kernel,
        qkv.count,
        qkv.width,
        #[inline(always)]
        |token, out| {
            out.copy_from_slice(qkv.row(token));
            for head in out.chunks_mut(heads.size).take(heads.queries + heads.keys) {
                let (low, high) = head.split_at_mut(heads.size / 2);
                for ((low, high), (cos, sin)) in low.iter_mut().zip(high).zip(cos.row(token).iter().zip(sin.row(token)))
                {
                    (*low, *high) = (*low * cos - *high * sin, *high * cos + *low * sin);
                }
            }
        },
    )
}
