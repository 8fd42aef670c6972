//! The engine on a small real model: sharing a batch changes no result.

use edic_engine::{Encoding, Engine, Finish, Prompt};
use edic_model::ops::{self, DeviceChoice};
use edic_model::{Backbone, Decoder};
use futures_util::future::join_all;

fn decoder() -> Decoder {
    let backbone = Backbone::Folder(concat!(env!("CARGO_MANIFEST_DIR"), "/../model/tests/fixtures/llama3").into());
    let ops = ops::open(DeviceChoice::Cpu, None).unwrap();
    Decoder::load(backbone.config().unwrap(), backbone.weights().unwrap(), ops, None).unwrap()
}

fn tokens(len: u32) -> Vec<u32> {
    (0..len).map(|index| (index * 31 + len) % 256).collect()
}

fn prompt(len: u32, temperature: f64) -> Prompt {
    Prompt { tokens: tokens(len), max_tokens: 12, temperature, seed: len.into(), stop: 999 }
}

#[tokio::test]
async fn generation_in_chunks_agrees_with_whole_passes() {
    let (decoder, mut expected) = (decoder(), tokens(450));
    for _ in 0..12 {
        let hidden = decoder.forward(&mut [expected[..].into()], None, 2).unwrap();
        let logits = decoder.logits(&hidden).unwrap().get(expected.len() - 1).unwrap();
        expected.push(logits.argmax(0).unwrap().to_scalar().unwrap());
    }
    let engine = Engine::start(decoder).unwrap();
    let completion = engine.generate(prompt(450, 0.0)).await.unwrap();
    assert_eq!((&completion.tokens[..], completion.finish), (&expected[450..], Finish::Length));
    let stopped = engine.generate(Prompt { stop: expected[450], ..prompt(450, 0.0) }).await.unwrap();
    assert_eq!((stopped.tokens.len(), stopped.finish), (0, Finish::Stop));
}

#[tokio::test]
async fn concurrent_work_gives_the_results_of_work_done_alone() {
    let (engine, lengths) = (&Engine::start(decoder()).unwrap(), [1, 300, 17, 700, 64]);
    let both = async |len| {
        let encoding = Encoding { sequences: vec![tokens(len), tokens(5)], adapter: None, depth: 1 + len as usize % 2 };
        let (hidden, completion) = tokio::join!(engine.encode(encoding), engine.generate(prompt(len, 1.0)));
        let hidden: Vec<_> = hidden.unwrap().iter().map(|rows| rows.to_vec2::<f32>().unwrap()).collect();
        (hidden, completion.unwrap())
    };
    for (len, together) in lengths.into_iter().zip(join_all(lengths.map(both)).await) {
        assert_eq!(together, both(len).await);
    }
}

#[tokio::test]
async fn bad_work_is_an_error_and_the_engine_goes_on() {
    let engine = Engine::start(decoder()).unwrap();
    let encoding = |token| Encoding { sequences: vec![vec![token]], adapter: None, depth: 1 };
    assert!(engine.encode(encoding(5000)).await.unwrap_err().to_string().contains("vocabulary"));
    assert!(engine.generate(prompt(2040, 0.0)).await.unwrap_err().to_string().contains("2048"));
    assert_eq!(engine.encode(encoding(5)).await.unwrap()[0].dims(), [1, 48]);
}
