//! The engine on a small real model: sharing a batch changes no result.

use std::sync::Arc;

use edic_engine::{Encoding, Engine, FreeText, Grammar, Prompt, Sampling, Walk, Wanted};
use edic_model::ops::{self, DeviceChoice};
use edic_model::{Adapter, Backbone, Decoder, Lora};
use futures_util::future::join_all;

const FIXTURE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../model/tests/fixtures/llama3");

fn decoder() -> Decoder {
    let backbone = Backbone::Folder(FIXTURE.into());
    let ops = ops::open(DeviceChoice::Cpu, None).unwrap();
    Decoder::load(backbone.config().unwrap(), backbone.weights().unwrap(), ops, None).unwrap()
}

fn tokens(len: u32) -> Vec<u32> {
    (0..len).map(|index| (index * 31 + len) % 256).collect()
}

fn adapter(decoder: &Decoder) -> Option<Arc<Adapter>> {
    let [config, weights] =
        [Lora::CONFIG_FILE, Lora::WEIGHTS_FILE].map(|name| std::fs::read(format!("{FIXTURE}/adapter/{name}")).unwrap());
    Some(Arc::new(decoder.adapter(&Lora::parse(&config, &weights).unwrap()).unwrap()))
}

fn prompt(len: u32, temperature: f64) -> Prompt {
    let (grammar, seed) = (Arc::new(FreeText { stop: 999, max_tokens: 12 }), len.into());
    let samplings = vec![Sampling { temperature, top: None, seed }];
    Prompt { tokens: tokens(len), adapter: None, grammar, given: Vec::new(), barred: None, samplings }
}

/// Fixed tokens, a pick among three and free text, twice over.
struct Form;

impl Grammar for Form {
    fn longest(&self) -> usize {
        2 * (250 + 1 + 3)
    }

    fn walk(&self, walk: &mut Walk) -> Result<(), Wanted> {
        (0..2).try_for_each(|_| {
            walk.say(&tokens(250));
            walk.one_of(&[7, 8, 9])?;
            walk.text(&[999], 3).map(drop)
        })
    }
}

#[tokio::test]
async fn completions_that_share_a_prompt_are_those_drawn_alone_and_score_the_same_again() {
    let decoder = Arc::new(decoder());
    let (engine, adapter) = (Engine::start(decoder.clone()).unwrap(), adapter(&decoder));
    let samplings: Vec<_> = (0..50).map(|seed| Sampling { temperature: 1.0, top: None, seed }).collect();
    let shared = Prompt { adapter: adapter.clone(), grammar: Arc::new(Form), samplings, ..prompt(300, 1.0) };
    let together = engine.generate(shared.clone()).await.unwrap();
    assert!(together.len() == 50 && together[0] != together[1]);
    for index in [0, 1, 49] {
        let alone = engine.generate(Prompt { samplings: vec![shared.samplings[index]], ..shared.clone() });
        assert_eq!(alone.await.unwrap()[0], together[index]);
        let mut walk = Walk::new(&shared.tokens, &together[index].picks);
        Form.walk(&mut walk).unwrap();
        let hidden = decoder.forward(&mut [walk.transcript.tokens[..].into()], adapter.as_deref(), 2).unwrap();
        let rows: Vec<_> = walk.transcript.choices.iter().map(|choice| hidden.get(choice.after).unwrap()).collect();
        let choices = Vec::from_iter(&walk.transcript.choices);
        let trained = decoder.log_probs(&candle_core::Tensor::stack(&rows, 0).unwrap(), &choices).unwrap();
        for scores in [trained, engine.score(walk.transcript.clone(), adapter.clone()).await.unwrap()] {
            assert!(
                scores.len() == 8 && scores.iter().zip(&together[index].log_probs).all(|(a, b)| (a - b).abs() < 0.05)
            );
        }
    }
    let resumed = engine.generate(Prompt { given: vec![9, 1], ..shared }).await.unwrap();
    assert!(resumed.iter().all(|one| one.picks.len() == 8 && one.picks.starts_with(&[9, 1])));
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
    assert_eq!(engine.generate(prompt(450, 0.0)).await.unwrap()[0].picks, expected[450..]);
    let barred = engine.generate(Prompt { barred: Some(expected[450]), ..prompt(450, 0.0) }).await.unwrap();
    assert_ne!(barred[0].picks[0], expected[450]);
    let grammar = Arc::new(FreeText { stop: expected[450], max_tokens: 12 });
    assert_eq!(engine.generate(Prompt { grammar, ..prompt(450, 0.0) }).await.unwrap()[0].picks, expected[450..451]);
}

#[tokio::test]
async fn concurrent_work_gives_the_results_of_work_done_alone() {
    let decoder = decoder();
    let adapter = adapter(&decoder);
    let (engine, lengths) = (&Engine::start(decoder).unwrap(), [1, 300, 17, 700, 64]);
    let both = async |len| {
        let encoding = Encoding { sequences: vec![tokens(len), tokens(5)], adapter: None, depth: 1 + len as usize % 2 };
        let prompt = Prompt { adapter: adapter.clone().filter(|_| len % 2 == 0), ..prompt(len, 1.0) };
        let (hidden, completion) = tokio::join!(engine.encode(encoding), engine.generate(prompt));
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
