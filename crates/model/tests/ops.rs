//! Each CPU kernel against the plain tensor ops, and each backward against finite differences.

mod common;

use candle_core::{DType, Tensor};
use common::*;
use edic_model::ops::{Heads, Ops, Rotation, Span};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

const HEADS: Heads = Heads { queries: 6, keys: 2, size: 40, causal: true };
const LENGTHS: [usize; 4] = [1, 70, 33, 5];
const TOKENS: usize = 109;
const QKV: usize = 400;

/// Compares an op with the reference, and its backward with the slope of `forward(x) · dy` along several directions.
fn check(
    x: &Tensor,
    forward: impl Fn(&dyn Ops, &Tensor) -> candle_core::Result<Tensor>,
    backward: impl Fn(&dyn Ops, &Tensor) -> candle_core::Result<Tensor>,
) {
    let mut rng = ChaCha8Rng::seed_from_u64(1);
    let expected = forward(&*reference(), x).unwrap();
    let dy = random(&mut rng, expected.dims()[0], expected.dims()[1]);
    for (ops, tolerance) in backends() {
        let (ops, gradient) = (&*ops, backward(&*ops, &dy).unwrap());
        assert_close(&forward(ops, x).unwrap(), &expected, tolerance / 3.0, ops.kernel());
        assert_close(&gradient, &backward(&*reference(), &dy).unwrap(), tolerance / 3.0, ops.kernel());
        for _ in 0..3 {
            // The step is large enough to stand out from bf16's rounding.
            let step = (random(&mut rng, x.dims()[0], x.dims()[1]) * 0.1).unwrap();
            let loss = |x: candle_core::Result<Tensor>| dot(&forward(ops, &x.unwrap()).unwrap(), &dy);
            let (measured, claimed) = ((loss(x + &step) - loss(x - &step)) / 2.0, dot(&gradient, &step));
            let typical = (dot(&gradient, &gradient) * dot(&step, &step) / x.elem_count() as f64).sqrt();
            assert!((measured - claimed).abs() < 0.08 * typical, "{}: {measured} against {claimed}", ops.kernel());
        }
    }
}

fn rng() -> ChaCha8Rng {
    ChaCha8Rng::seed_from_u64(7)
}

#[test]
fn rms_norm_over_whole_rows_and_over_heads() {
    let rng = &mut rng();
    let x = random(rng, TOKENS, QKV);
    for weight in [random(rng, 1, QKV), random(rng, 8, 40)] {
        let backward = |ops: &dyn Ops, dy: &Tensor| ops.rms_norm_backward(&x, &weight, 1e-5, dy, Some(&x))? - &x;
        check(&x, |ops, x| ops.rms_norm(x, &weight, 1e-5), backward);
    }
}

#[test]
fn layer_norm() {
    let (x, affine) = ((random(&mut rng(), TOKENS, 83) + 0.5).unwrap(), random(&mut rng(), 2, 83));
    let backward =
        |ops: &dyn Ops, dy: &Tensor| ops.layer_norm_backward(&x, &affine, 1e-12, [&(dy * 0.25)?, &(dy * 0.75)?]);
    check(&x, |ops, x| ops.layer_norm(x, &affine, 1e-12), backward);
}

#[test]
fn gelu() {
    let x = (random(&mut rng(), TOKENS, 83) * 4.0).unwrap();
    check(&x, |ops, x| ops.gelu(x), |ops, dy| ops.gelu_backward(&x, dy));
}

#[test]
fn swiglu() {
    let x = (random(&mut rng(), TOKENS, 2 * 83) * 4.0).unwrap();
    check(&x, |ops, x| ops.swiglu(x), |ops, dy| ops.swiglu_backward(&x, dy));
}

#[test]
fn rotary() {
    let (x, angles) = (random(&mut rng(), TOKENS, QKV), (random(&mut rng(), TOKENS, 20) * 3.0).unwrap());
    let rotation = Rotation { cos: angles.cos().unwrap(), sin: angles.sin().unwrap() };
    check(&x, |ops, x| ops.rotate(x, HEADS, &rotation), |ops, dy| ops.rotate(dy, HEADS, &rotation.inverse()?));
}

#[test]
fn attention() {
    let x = (random(&mut rng(), TOKENS, QKV) * 1.5).unwrap();
    for heads in [HEADS, Heads { causal: false, ..HEADS }] {
        let forward = |ops: &dyn Ops, x: &Tensor| ops.attention(x, heads, &mut Span::uncached(&LENGTHS));
        check(&x, forward, |ops, dy| ops.attention_backward(&x, heads, &LENGTHS, dy));
    }
}

#[test]
fn attention_over_several_blocks_of_queries() {
    let x = random(&mut rng(), 1100, QKV);
    let forward = |ops: &dyn Ops| ops.attention(&x, HEADS, &mut Span::uncached(&[1100])).unwrap();
    for (ops, tolerance) in backends() {
        assert_close(&forward(&*ops), &forward(&*reference()), tolerance / 3.0, ops.kernel());
    }
}

#[test]
fn projection() {
    let (x, weight) = (random(&mut rng(), TOKENS, 77), random(&mut rng(), 101, 77));
    check(&x, |ops, x| ops.matrix(&weight)?.apply(x, None), |ops, dy| ops.matrix(&weight)?.apply_transposed(dy, None));
}

#[test]
fn outer_product_is_the_gradient_of_a_weight() {
    let (x, weight) = (random(&mut rng(), TOKENS, 77), random(&mut rng(), 24, 77));
    check(&weight, |ops, weight| ops.matrix(weight)?.apply(&x, None), |ops, dy| ops.outer(dy, &x));
}

#[test]
fn products_of_any_shape_are_exact_for_bf16_operands() {
    let rng = &mut rng();
    let mut shapes = vec![(1, 1, 1), (400, 1100, 70), (3, 64, 2100)];
    shapes.extend((1..=40).map(|rows| (rows, rng.random_range(1..140), rng.random_range(1..140))));
    for ops in kernels() {
        for &(rows, inputs, outputs) in &shapes {
            let mut draw = |a, b| random(rng, a, b).to_dtype(DType::BF16).unwrap().to_dtype(DType::F32).unwrap();
            let (x, weight, y) = (draw(rows, inputs), draw(outputs, inputs), draw(rows, outputs));
            let results = |ops: &dyn Ops| {
                let matrix = ops.matrix(&weight).unwrap();
                [matrix.apply(&x, Some(&y)), matrix.apply_transposed(&y, Some(&x)), ops.outer(&y, &x)]
                    .map(Result::unwrap)
            };
            for (actual, expected) in results(&*ops).iter().zip(&results(&*reference())) {
                assert_close(actual, expected, 1e-5, &format!("{} {rows}x{inputs}x{outputs}", ops.kernel()));
            }
        }
    }
}

#[test]
fn frozen_products_keep_small_channels_beside_a_huge_one_and_never_hide_a_nan() {
    let rng = &mut rng();
    for (ops, rows) in kernels().iter().flat_map(|ops| [1, 13, 70].map(|rows| (ops, rows))) {
        let (inputs, outputs) = (rng.random_range(130..300), rng.random_range(40..140));
        let sizes = Tensor::from_iter((0..inputs).map(|channel| if channel == 5 { 100f32 } else { 1.0 }), ops.device())
            .unwrap();
        let x = random(rng, rows, inputs).broadcast_mul(&sizes).unwrap();
        let weight = random(rng, outputs, inputs).broadcast_div(&sizes).unwrap();
        let (bias, y) = (random(rng, 1, outputs).squeeze(0).unwrap(), random(rng, rows, outputs));
        let results = |ops: &dyn Ops| {
            let matrix = ops.frozen(&weight, Some(&bias)).unwrap();
            [matrix.apply(&x, Some(&y)), matrix.apply_transposed(&y, None)].map(Result::unwrap)
        };
        // One scale for a row as it stands would round most of its channels to 0 or 1.
        for (actual, expected) in results(&**ops).iter().zip(&results(&*reference())) {
            assert_close(actual, expected, 0.07, ops.kernel());
        }
        let spoilt = ops.frozen(&weight, None).unwrap().apply(&(&x * f64::NAN).unwrap(), None).unwrap();
        assert!(spoilt.flatten_all().unwrap().to_vec1::<f32>().unwrap().iter().all(|one| one.is_nan()));
    }
}

#[test]
fn many_threads_can_be_the_first_to_need_a_transposed_weight() {
    let (done, finished) = std::sync::mpsc::channel();
    rayon::ThreadPoolBuilder::new().num_threads(16).build().unwrap().spawn(move || {
        use rayon::prelude::*;
        let (weight, dy) = (random(&mut rng(), 1024, 512), random(&mut rng(), 2, 1024));
        for ops in kernels().iter().cycle().take(1000) {
            let matrix = ops.frozen(&weight, None).unwrap();
            (0..8).into_par_iter().for_each(|_| drop(matrix.apply_transposed(&dy, None).unwrap()));
        }
        done.send(()).unwrap();
    });
    finished.recv_timeout(std::time::Duration::from_secs(60)).expect("a thread waits for itself");
}
