//! Faults injected under the real weights, by a device that fails when it is told to.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use candle_core::{Device, Result, Tensor};
use edic_guard::api::{ActRequest, ClassifyRequest, Verdict};
use edic_guard::{ModelOptions, Roles};
use edic_model::ops::{Heads, LayerCache, Matrix, Ops, Rotation, Span};

use super::{Arc, Guard, Model};

const FAULTS: [fn(Tensor) -> Result<Tensor>; 5] =
    [Ok, |_| panic!("injected"), |x| x * f64::NAN, |x| x * f64::INFINITY, |_| candle_core::bail!("out of memory")];

struct Faulty {
    real: Arc<dyn Ops>,
    fault: AtomicUsize,
}

macro_rules! delegate {
    ($($name:ident($($argument:ident: $kind:ty),*) -> $result:ty;)*) => {
        $(fn $name(&self, $($argument: $kind),*) -> $result { self.real.$name($($argument),*) })*
    };
}

impl Ops for Faulty {
    fn swiglu(&self, gate_up: &Tensor) -> Result<Tensor> {
        FAULTS[self.fault.load(SeqCst)](self.real.swiglu(gate_up)?)
    }

    fn gelu(&self, x: &Tensor) -> Result<Tensor> {
        FAULTS[self.fault.load(SeqCst)](self.real.gelu(x)?)
    }

    fn cache(&self, heads: Heads, capacity: usize) -> Result<LayerCache> {
        assert_ne!(self.fault.load(SeqCst), 1, "no memory for a cache");
        self.real.cache(heads, capacity)
    }

    delegate! {
        device() -> &Device;
        kernel() -> &'static str;
        workers() -> Option<&rayon::ThreadPool>;
        matrix(weight: &Tensor) -> Result<Box<dyn Matrix>>;
        frozen(weight: &Tensor, bias: Option<&Tensor>) -> Result<Box<dyn Matrix>>;
        layer_norm(x: &Tensor, affine: &Tensor, eps: f32) -> Result<Tensor>;
        layer_norm_backward(x: &Tensor, affine: &Tensor, eps: f32, dy: [&Tensor; 2]) -> Result<Tensor>;
        gelu_backward(x: &Tensor, dy: &Tensor) -> Result<Tensor>;
        outer(a: &Tensor, b: &Tensor) -> Result<Tensor>;
        rms_norm(x: &Tensor, weight: &Tensor, eps: f32) -> Result<Tensor>;
        rms_norm_backward(x: &Tensor, weight: &Tensor, eps: f32, dy: &Tensor, add: Option<&Tensor>) -> Result<Tensor>;
        swiglu_backward(gate_up: &Tensor, dy: &Tensor) -> Result<Tensor>;
        copy_cache(cache: &LayerCache) -> Result<LayerCache>;
        rotate(qkv: &Tensor, heads: Heads, rotation: &Rotation) -> Result<Tensor>;
        attention(qkv: &Tensor, heads: Heads, spans: &mut [Span]) -> Result<Tensor>;
        attention_backward(qkv: &Tensor, heads: Heads, lengths: &[usize], dy: &Tensor) -> Result<Tensor>;
    }
}

#[tokio::test]
async fn a_fault_is_an_error_and_a_lasting_one_drops_readiness_until_it_ends() {
    let options = ModelOptions::default();
    let device = Arc::new(Faulty { real: options.device.open().unwrap(), fault: 0.into() });
    let ops = device.clone();
    let model = Model::new(Arc::new(move || Guard::load_on(ops.clone(), &options, Roles::All, 16)), true);
    let guard = model.load().await.unwrap();
    let request = |n| ClassifyRequest { documents: vec![format!("Room {n} is free.")], ..Default::default() };
    for fault in 1..FAULTS.len() {
        device.fault.store(fault, SeqCst);
        assert!(guard.classify(request(fault)).await.is_err(), "fault {fault}");
        // With no document, only the writer runs.
        assert!(guard.act(ActRequest { max_tokens: Some(2), ..Default::default() }).await.is_err(), "fault {fault}");
        device.fault.store(0, SeqCst);
        assert_eq!(guard.classify(request(fault)).await.unwrap().documents[0].verdict, Verdict::Clean);
    }

    let mut state = model.state();
    let story = async {
        device.fault.store(2, SeqCst);
        model.report_fault();
        state.wait_for(|state| state.unready().is_some()).await.unwrap();
        assert!(model.guard().await.is_none() && model.load().await.is_err());
        device.fault.store(0, SeqCst);
        state.wait_for(|state| state.unready().is_none()).await.unwrap();
        model.guard().await.unwrap().classify(request(0)).await.unwrap();
    };
    tokio::select! { () = story => {}, _ = model.recover_from_faults() => {} }
}
