#![allow(dead_code)]

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use candle_core::{DType, Device, Tensor};
use edic_model::ops::{Kernel, Ops, TensorOps};
use edic_model::{Backbone, Decoder, Lora};
use rand::Rng;

pub fn fixture(name: &str) -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

/// A fixture's tokens, and what transformers made of them.
pub fn expected(name: &str) -> (Vec<u32>, HashMap<String, Tensor>) {
    let tensors = candle_core::safetensors::load(fixture(name).join("expected.safetensors"), &Device::Cpu).unwrap();
    (tensors["ids"].to_dtype(DType::U32).unwrap().to_vec1().unwrap(), tensors)
}

/// The real model behind a fixture, and the fixture's other settings.
pub fn source(name: &str) -> (Backbone, HashMap<String, String>) {
    let source: HashMap<String, String> =
        serde_json::from_slice(&std::fs::read(fixture(name).join("source.json")).unwrap()).unwrap();
    (Backbone::named(&source["id"], &source["revision"]), source)
}

pub fn reference() -> Arc<dyn Ops> {
    Arc::new(TensorOps::new(Device::Cpu, DType::F32))
}

pub fn kernels() -> Vec<Arc<dyn Ops>> {
    Kernel::available().into_iter().map(|kernel| kernel.ops().unwrap()).collect()
}

/// Every way to run on this machine, with the relative error that its precision allows.
/// The f16 tensor ops stand in for the GPU's bf16, which candle cannot multiply on a CPU.
pub fn backends() -> Vec<(Arc<dyn Ops>, f32)> {
    let mut all = vec![(reference(), 1e-4), (Arc::new(TensorOps::new(Device::Cpu, DType::F16)) as _, 1e-2)];
    all.extend(kernels().into_iter().map(with_tolerance));
    all
}

pub fn with_tolerance(kernel: Arc<dyn Ops>) -> (Arc<dyn Ops>, f32) {
    let tolerance = if kernel.kernel().ends_with("-int8") { 8e-2 } else { 3e-2 };
    (kernel, tolerance)
}

pub fn load(backbone: &Backbone, ops: Arc<dyn Ops>) -> Decoder {
    Decoder::load(backbone.config().unwrap(), backbone.weights().unwrap(), ops, None).unwrap()
}

pub fn small(name: &str, ops: Arc<dyn Ops>) -> Decoder {
    load(&Backbone::Folder(fixture(name)), ops)
}

pub fn lora(name: &str) -> Lora {
    let read = |file| std::fs::read(fixture(name).join("adapter").join(file)).unwrap();
    Lora::parse(&read(Lora::CONFIG_FILE), &read(Lora::WEIGHTS_FILE)).unwrap()
}

pub fn random(rng: &mut impl Rng, rows: usize, columns: usize) -> Tensor {
    let values = (0..rows * columns).map(|_| rng.random_range(-1f32..1.0)).collect();
    Tensor::from_vec(values, (rows, columns), &Device::Cpu).unwrap()
}

pub fn dot(a: &Tensor, b: &Tensor) -> f64 {
    (a * b).unwrap().to_dtype(DType::F64).unwrap().sum_all().unwrap().to_scalar().unwrap()
}

#[track_caller]
pub fn assert_close(actual: &Tensor, expected: &Tensor, tolerance: f32, what: &str) {
    let difference = (actual - expected).unwrap();
    let error = (dot(&difference, &difference) / dot(expected, expected).max(1e-12)).sqrt();
    assert!(error <= tolerance.into(), "{what}: relative error {error}, allowed {tolerance}");
}
