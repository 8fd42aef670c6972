//! The fused ops that treat each token alone: norms, activations and rotary, with their backwards.

use super::Kernel;
use super::math::{dot, sigmoid, total};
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

/// Writes `x` less its mean, and returns the inverse of its deviation.
#[inline(always)]
fn centre(x: &[f32], eps: f32, out: &mut [f32]) -> f32 {
    let mean = total(x) / x.len() as f32;
    for (out, x) in out.iter_mut().zip(x) {
        *out = x - mean;
    }
    inverse_rms(out, eps)
}

pub fn layer_norm(kernel: Kernel, x: Rows, affine: Rows, eps: f32) -> Vec<f32> {
    map(
        kernel,
        x.count,
        x.width,
        #[inline(always)]
        |token, out| {
            let scale = centre(x.row(token), eps, out);
            for ((out, weight), &bias) in out.iter_mut().zip(affine.row(0)).zip(affine.row(1)) {
                *out = out.mul_add(scale * weight, bias);
            }
        },
    )
}

pub fn layer_norm_backward(kernel: Kernel, x: Rows, affine: Rows, eps: f32, dy: [Rows; 2]) -> Vec<f32> {
    map(
        kernel,
        x.count,
        x.width,
        #[inline(always)]
        |token, d| {
            let (mut centred, size) = (vec![0.0; x.width], x.width as f32);
            let scale = centre(x.row(token), eps, &mut centred);
            for ((d, weight), (a, b)) in
                d.iter_mut().zip(affine.row(0)).zip(dy[0].row(token).iter().zip(dy[1].row(token)))
            {
                *d = (a + b) * weight;
            }
            let (mean, along) = (total(d) / size, dot(d, &centred) * scale * scale / size);
            for (d, x) in d.iter_mut().zip(&centred) {
                *d = (*d - mean - x * along) * scale;
            }
        },
    )
}

/// The normal distribution is `sigmoid(x * (a + b * x * x))` to within 0.00015.
const NORMAL: (f32, f32) = (1.5976, 0.070_566);

pub fn gelu(kernel: Kernel, x: Rows) -> Vec<f32> {
    map(
        kernel,
        x.count,
        x.width,
        #[inline(always)]
        |token, out| {
            for (out, &x) in out.iter_mut().zip(x.row(token)) {
                *out = x * sigmoid(x * (x * x).mul_add(NORMAL.1, NORMAL.0));
            }
        },
    )
}

pub fn gelu_backward(kernel: Kernel, x: Rows, dy: Rows) -> Vec<f32> {
    map(
        kernel,
        x.count,
        x.width,
        #[inline(always)]
        |token, out| {
            for ((out, &x), dy) in out.iter_mut().zip(x.row(token)).zip(dy.row(token)) {
                let open = sigmoid(x * (x * x).mul_add(NORMAL.1, NORMAL.0));
                *out = dy * open * (1.0 + x * (1.0 - open) * (x * x).mul_add(3.0 * NORMAL.1, NORMAL.0));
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
