//! The decoder against Hugging Face transformers and PEFT. `scripts/make_fixtures.py` writes the fixtures.

mod common;

use candle_core::{DType, Tensor};
use common::*;
use edic_model::{Decoder, Lora, Recording, Role, Sequence, Tokenizer};

fn logits(decoder: &Decoder, sequence: Sequence, adapter: Option<&edic_model::Adapter>) -> Tensor {
    decoder.logits(&decoder.forward(&mut [sequence], adapter, decoder.depth()).unwrap()).unwrap()
}

fn check_logits(name: &str) {
    let (ids, expected) = expected(name);
    for (ops, tolerance) in backends() {
        let (kernel, decoder) = (ops.kernel(), small(name, ops));
        assert_close(&logits(&decoder, ids[..].into(), None), &expected["logits"], tolerance, kernel);
        let adapter = decoder.adapter(&lora(name)).unwrap();
        assert_close(&logits(&decoder, ids[..].into(), Some(&adapter)), &expected["adapted_logits"], tolerance, kernel);
    }
}

fn check_cached_decoding(name: &str) {
    let (ids, expected) = expected(name);
    for (ops, tolerance) in backends() {
        let (kernel, decoder) = (ops.kernel(), small(name, ops));
        let mut cache = decoder.cache(ids.len()).unwrap();
        let chunks = [&ids[..19], &ids[19..58]].into_iter().chain(ids[58..].chunks(1));
        let steps: Vec<_> =
            chunks.map(|tokens| logits(&decoder, Sequence { tokens, cache: Some(&mut cache) }, None)).collect();
        assert_close(&Tensor::cat(&steps, 0).unwrap(), &expected["logits"], tolerance, kernel);
        let full = Sequence { tokens: &[1], cache: Some(&mut cache) };
        assert!(decoder.forward(&mut [full], None, 1).is_err(), "a full cache takes no more");
    }
}

fn check_lora_gradients(name: &str) {
    let ((ids, expected), lora) = (expected(name), lora(name));
    for (ops, tolerance) in backends() {
        let (kernel, decoder) = (ops.kernel(), small(name, ops));
        let adapter = decoder.adapter(&lora).unwrap();
        for recording in [Recording::Everything, Recording::LayerInputs] {
            let (_, tape) = decoder.record(&[&ids], &adapter, decoder.depth(), recording).unwrap();
            let gradients = decoder.backward(tape, &decoder.logits_backward(&expected["d_logits"]).unwrap()).unwrap();
            assert!(gradients.keys().eq(lora.tensors.keys()));
            for (name, gradient) in &gradients {
                assert_close(gradient, &expected[name], 2.0 * tolerance, &format!("{kernel} {name}"));
            }
        }
    }
}

#[test]
fn parity_qwen3_logits() {
    check_logits("qwen3");
}

#[test]
fn parity_llama3_logits() {
    check_logits("llama3");
}

#[test]
fn parity_qwen3_cached_decoding() {
    check_cached_decoding("qwen3");
}

#[test]
fn parity_llama3_cached_decoding() {
    check_cached_decoding("llama3");
}

#[test]
fn parity_qwen3_lora_gradients() {
    check_lora_gradients("qwen3");
}

#[test]
fn parity_llama3_lora_gradients() {
    check_lora_gradients("llama3");
}

#[test]
fn parity_smollm2_template_and_logits() {
    let (backbone, source) = source("smollm2");
    let (ids, expected) = expected("smollm2");
    let turns = [(Role::System, &*source["system"]), (Role::User, &*source["user"])];
    assert_eq!(backbone.tokenizer().unwrap().chat(&turns, Role::Assistant).unwrap(), ids);

    for (ops, tolerance) in kernels().into_iter().map(with_tolerance).chain([(reference(), 1e-4)]) {
        let (kernel, decoder) = (ops.kernel(), load(&backbone, ops));
        let picked = logits(&decoder, ids[..].into(), None).gather(&expected["columns"], 1).unwrap();
        assert_close(&picked, &expected["logits"], tolerance, kernel);
        let stopped = decoder.forward(&mut [ids[..].into()], None, 12).unwrap().narrow(0, ids.len() - 4, 4).unwrap();
        assert_close(&stopped, &expected["after_12_layers"], tolerance, kernel);
    }
}

#[test]
fn parity_qwen3_adapter_trained_here() {
    let [config, weights] =
        [Lora::CONFIG_FILE, Lora::WEIGHTS_FILE].map(|name| std::fs::read(fixture("trained").join(name)).unwrap());
    let ((ids, expected), lora) = (expected("trained"), Lora::parse(&config, &weights).unwrap());
    // What PEFT loaded is what would be written today.
    assert_eq!(Lora::serialize_tensors(&lora.tensors, DType::BF16).unwrap(), weights);
    assert_eq!(serde_json::json!(lora.config), serde_json::from_slice::<serde_json::Value>(&config).unwrap());
    let decoder = small("qwen3", reference());
    let adapter = decoder.adapter(&lora).unwrap();
    assert_close(&logits(&decoder, ids[..].into(), Some(&adapter)), &expected["logits"], 1e-4, "logits");
}

#[test]
fn qwen3_and_llama3_chats_are_spelled_as_their_templates_spell_them() {
    let header = |role| format!("<|start_header_id|>{role}<|end_header_id|>\n\n");
    let llama =
        format!("<|begin_of_text|>{}S<|eot_id|>{}U<|eot_id|>{}", header("system"), header("user"), header("assistant"));
    let qwen = "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nU<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n";
    for (name, text) in [("llama3", &*llama), ("qwen3", qwen)] {
        let path = fixture(name).join("tokenizer.json");
        let ours = Tokenizer::read(&path).unwrap().chat(&[(Role::System, "S"), (Role::User, "U")], Role::Assistant);
        assert_eq!(
            ours.unwrap(),
            tokenizers::Tokenizer::from_file(path).unwrap().encode(text, false).unwrap().get_ids()
        );
    }
}
