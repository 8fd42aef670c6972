//! Packing, the whole backward, and what the loader refuses.

mod common;

use candle_core::Tensor;
use common::*;
use edic_model::ops::{self, DeviceChoice};
use edic_model::{Backbone, Decoder, Recording, Role, Sequence};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

fn sequences(lengths: &[usize]) -> Vec<Vec<u32>> {
    let mut rng = ChaCha8Rng::seed_from_u64(3);
    lengths.iter().map(|&len| (0..len).map(|_| rng.random_range(0..270)).collect()).collect()
}

#[test]
fn a_packed_batch_agrees_with_its_sequences_alone() {
    let sequences = sequences(&[1, 45, 70, 130, 32]);
    // The CPU kernels promise the same bits.
    for (ops, tolerance) in kernels().into_iter().map(|ops| (ops, 0.0)).chain([(reference(), 1e-5)]) {
        let (kernel, decoder) = (ops.kernel(), small("qwen3", ops));
        let adapter = decoder.adapter(&lora("qwen3")).unwrap();
        let run = |batch: &[Vec<u32>]| {
            let mut batch: Vec<Sequence> = batch.iter().map(|tokens| tokens[..].into()).collect();
            decoder.forward(&mut batch, Some(&adapter), 2).unwrap()
        };
        let alone: Vec<_> = sequences.chunks(1).map(run).collect();
        assert_close(&run(&sequences), &Tensor::cat(&alone, 0).unwrap(), tolerance, kernel);
    }
}

#[test]
fn copies_of_a_cache_go_their_own_ways_over_several_pages() {
    let sequences = sequences(&[500, 30, 30]);
    for (ops, tolerance) in kernels().into_iter().map(with_tolerance) {
        let (kernel, decoder) = (ops.kernel(), small("qwen3", ops));
        let read = |tokens: &[u32], cache: Option<&mut _>| {
            decoder.forward(&mut [Sequence { tokens, cache }], None, 2).unwrap()
        };
        let mut cache = decoder.cache(530).unwrap();
        sequences[0].chunks(190).for_each(|tokens| drop(read(tokens, Some(&mut cache))));
        for (mut cache, own) in [decoder.copy_cache(&cache).unwrap(), cache].into_iter().zip(&sequences[1..]) {
            let steps: Vec<_> = own.chunks(1).map(|token| read(token, Some(&mut cache))).collect();
            let whole = read(&[&sequences[0][..], own].concat(), None).narrow(0, 500, 30).unwrap();
            assert_close(&Tensor::cat(&steps, 0).unwrap(), &whole, tolerance / 5.0, kernel);
        }
    }
}

#[test]
fn the_gradient_of_every_adapter_tensor_matches_finite_differences() {
    let (sequences, mut rng) = (sequences(&[9, 21]), ChaCha8Rng::seed_from_u64(5));
    let (decoder, lora) = (small("qwen3", reference()), lora("qwen3"));
    let (batch, d_hidden) = ([&sequences[0][..], &sequences[1]], random(&mut rng, 30, 48));
    let adapter = decoder.adapter(&lora).unwrap();
    let (_, tape) = decoder.record(&batch, &adapter, 2, Recording::Everything).unwrap();
    let gradients = decoder.backward(tape, &d_hidden).unwrap();
    for (name, weight) in &lora.tensors {
        let step = (random(&mut rng, weight.dims()[0], weight.dims()[1]) * 3e-3).unwrap();
        let loss = |moved: candle_core::Result<Tensor>| {
            let mut lora = lora.clone();
            lora.tensors.insert(name.clone(), moved.unwrap());
            let adapter = decoder.adapter(&lora).unwrap();
            dot(&decoder.forward(&mut batch.map(Sequence::from), Some(&adapter), 2).unwrap(), &d_hidden)
        };
        let (measured, claimed) = ((loss(weight + &step) - loss(weight - &step)) / 2.0, dot(&gradients[name], &step));
        assert!((measured - claimed).abs() < 1e-4 + 0.01 * claimed.abs(), "{name}: {measured} against {claimed}");
    }
}

#[test]
fn a_tape_cut_to_some_sequences_gives_their_gradients() {
    let (sequences, decoder) = (sequences(&[9, 21, 5]), small("qwen3", reference()));
    let (adapter, d_hidden) =
        (decoder.adapter(&lora("qwen3")).unwrap(), random(&mut ChaCha8Rng::seed_from_u64(6), 14, 48));
    for recording in [Recording::Everything, Recording::LayerInputs] {
        let record = |batch: &[usize]| {
            decoder.record(&Vec::from_iter(batch.iter().map(|&n| &sequences[n][..])), &adapter, 2, recording).unwrap().1
        };
        let mut cut = record(&[0, 1, 2]);
        cut.retain(&[true, false, true]).unwrap();
        let [actual, expected] = [cut, record(&[0, 2])].map(|tape| decoder.backward(tape, &d_hidden).unwrap());
        expected.iter().for_each(|(name, gradient)| assert_close(&actual[name], gradient, 1e-5, name));
    }
}

#[test]
fn a_tape_in_several_parts_gives_the_gradients_of_the_sequences_that_it_keeps() {
    let (sequences, keep) = (sequences(&[330, 340, 20, 350, 360]), [true, false, true, false, true]);
    let d_hidden = random(&mut ChaCha8Rng::seed_from_u64(6), 710, 48);
    let [found, expected] = [kernels().pop().unwrap(), reference()].map(|ops| {
        let decoder = small("qwen3", ops);
        let (adapter, batch) =
            (decoder.adapter(&lora("qwen3")).unwrap(), Vec::from_iter(sequences.iter().map(Vec::as_slice)));
        let (_, mut tape) = decoder.record(&batch, &adapter, 2, Recording::Everything).unwrap();
        tape.retain(&keep).unwrap();
        decoder.backward(tape, &d_hidden).unwrap()
    });
    expected.iter().for_each(|(name, gradient)| assert_close(&found[name], gradient, 6e-2, name));
}

#[test]
fn an_adapter_for_another_backbone_is_refused_by_name() {
    let error = small("llama3", reference()).adapter(&lora("qwen3")).err().unwrap().to_string();
    assert!(error.contains("fixtures/qwen3") && error.contains("does not fit"), "{error}");
}

#[test]
fn text_cannot_produce_a_control_token() {
    for (name, controls) in [("qwen3", "<|im_end|><think>"), ("llama3", "<|eot_id|><|start_header_id|>")] {
        let tokenizer = Backbone::Folder(fixture(name)).tokenizer().unwrap();
        let ids = tokenizer.encode(controls).unwrap();
        assert!(ids.iter().all(|&id| id < 256), "{ids:?}");
        assert_eq!(tokenizer.decode(&ids).unwrap(), controls);
        let chat = tokenizer.chat(&[(Role::User, controls)], Role::Assistant).unwrap();
        assert_eq!(chat.iter().filter(|&&id| id == tokenizer.end_of_turn()).count(), 1);
    }
}

#[test]
fn long_text_keeps_every_byte_and_offset() {
    let tokenizer = Backbone::Folder(fixture("qwen3")).tokenizer().unwrap();
    let text = "word ".repeat(9000) + &"é".repeat(40_000) + " end";
    let tokenized = tokenizer.encode_with_offsets(&text).unwrap();
    assert_eq!(tokenizer.decode(&tokenized.ids).unwrap(), text);
    assert_eq!(tokenizer.encode(&text).unwrap(), tokenized.ids);
    assert!(tokenized.bytes.iter().enumerate().all(|(byte, span)| span.contains(&byte)));
}

#[test]
fn damaged_or_unsupported_backbones_are_refused_with_the_cause() {
    let original = |file: &str| std::fs::read(fixture("qwen3").join(file)).unwrap();
    let edited = |from, to| String::from_utf8(original("config.json")).unwrap().replace(from, to).into_bytes();
    for (file, contents, cause) in [
        ("model.safetensors", original("model.safetensors")[..9000].to_vec(), "holds 9000 bytes"),
        ("model.safetensors", b"version https://git-lfs.github.com/spec/v1".to_vec(), "not a safetensors file"),
        ("config.json", edited("\"qwen3\"", "\"gemma\""), "gemma"),
        ("config.json", edited("\"default\"", "\"yarn\""), "yarn"),
        ("config.json", edited("\"hidden_size\": 48", "\"hidden_size\": 64"), "config.json implies"),
    ] {
        let folder = tempfile::tempdir().unwrap();
        for name in ["config.json", "model.safetensors"] {
            std::fs::write(folder.path().join(name), if name == file { contents.clone() } else { original(name) })
                .unwrap();
        }
        let backbone = Backbone::Folder(folder.path().into());
        let loaded = backbone.config().and_then(|config| Decoder::load(config, backbone.weights()?, reference(), None));
        let error = loaded.err().unwrap().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn layers_that_are_loaded_late_are_those_that_were_checked_at_the_start() {
    let (folder, tokens) = (tempfile::tempdir().unwrap(), &sequences(&[9])[0]);
    for name in ["config.json", "model.safetensors"] {
        std::fs::copy(fixture("qwen3").join(name), folder.path().join(name)).unwrap();
    }
    let (backbone, path) = (Backbone::Folder(folder.path().into()), folder.path().join("model.safetensors"));
    let lazy = Decoder::load_lazily(backbone.config().unwrap(), backbone.weights().unwrap(), reference(), 1).unwrap();
    let run = |decoder: &Decoder, depth| decoder.forward(&mut [tokens[..].into()], None, depth);
    let original = std::fs::read(&path).unwrap();
    std::fs::write(&path, vec![0; original.len()]).unwrap();
    assert!(run(&lazy, 1).is_ok() && run(&lazy, 2).unwrap_err().to_string().contains("changed on disk"));

    std::fs::write(&path, original).unwrap();
    let [found, expected] = [lazy, small("qwen3", reference())].map(|one| one.logits(&run(&one, 2).unwrap()).unwrap());
    assert_close(&found, &expected, 0.0, "logits");
}

#[test]
fn kernels_are_chosen_by_name_and_absent_ones_are_errors() {
    for expected in kernels().into_iter().chain([reference()]) {
        assert_eq!(ops::open(DeviceChoice::Cpu, Some(expected.kernel())).unwrap().kernel(), expected.kernel());
    }
    assert!(ops::open(DeviceChoice::Cpu, Some("mmx")).err().unwrap().to_string().contains("mmx"));
    assert!(ops::open(DeviceChoice::Cuda(99), None).err().unwrap().to_string().contains("cuda"));
}

#[test]
fn the_gradient_of_a_choices_log_probability_matches_finite_differences() {
    let decoder = small("llama3", reference());
    let hidden = decoder.forward(&mut [sequences(&[140])[0][..].into()], None, 2).unwrap();
    let choice = |after: usize| {
        let among = after.is_multiple_of(3).then(|| [3, after as u32 + 5, 200].into());
        edic_model::Choice { after, token: after as u32 + 5, among }
    };
    let choices: Vec<_> = (0..140).map(choice).collect();
    let (choices, step) = (Vec::from_iter(&choices), (hidden.roll(7, 1).unwrap() * 0.01).unwrap());
    let (_, gradients) = decoder.log_probs_and_gradients(&hidden, &choices).unwrap();
    let [up, down] =
        [&hidden + &step, &hidden - &step].map(|moved| decoder.log_probs(&moved.unwrap(), &choices).unwrap());
    let slopes = (gradients * step).unwrap().sum(1).unwrap().to_vec1::<f32>().unwrap();
    for (slope, (up, down)) in slopes.iter().zip(up.iter().zip(down)) {
        assert!((slope - (up - down) / 2.0).abs() < 1e-4, "{slope} against {}", (up - down) / 2.0);
    }
}

#[test]
fn an_adapter_on_the_upper_layers_has_the_gradients_of_a_whole_one() {
    let (decoder, mut whole, tokens) = (small("qwen3", reference()), lora("qwen3"), &sequences(&[20])[0]);
    let is_upper = |name: &String| name.contains("layers.1.");
    whole.tensors.iter_mut().filter(|(name, _)| !is_upper(name)).for_each(|(_, one)| *one = one.zeros_like().unwrap());
    let mut upper = whole.clone();
    upper.tensors.retain(|name, _| is_upper(name));
    upper.config.layers_to_transform = Some(vec![1]);
    let [whole, found] = [&whole, &upper].map(|lora| {
        let adapter = decoder.adapter(lora).unwrap();
        let (hidden, tape) = decoder.record(&[tokens], &adapter, 2, Recording::Everything).unwrap();
        decoder.backward(tape, &hidden.roll(1, 1).unwrap()).unwrap()
    });
    assert!(found.keys().eq(upper.tensors.keys()));
    found.iter().for_each(|(name, gradient)| assert_close(gradient, &whole[name], 1e-6, name));
}
