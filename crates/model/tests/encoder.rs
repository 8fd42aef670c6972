//! The BERT encoder against transformers and PEFT, and its tokenizer against the library's.

mod common;

use common::*;
use edic_model::{Decoder, Recording};
use rand::SeedableRng;
use rand::seq::IndexedRandom;

#[test]
fn parity_minilm_states_and_lora_gradients() {
    let (backbone, (ids, expected), lora) = (source("minilm").0, expected("minilm"), lora("minilm"));
    for (ops, tolerance) in backends() {
        // GELU is approximated, and the embeddings are kept in f16.
        let (kernel, tolerance) = (ops.kernel(), tolerance.max(1e-3));
        let load = |merged| Decoder::load_merged(backbone.config()?, &mut backbone.weights()?, ops.clone(), 6, merged);
        let states = |decoder: &Decoder| decoder.forward(&mut [ids[..].into()], None, 6).unwrap();
        let decoder = load(None).unwrap();
        assert_close(&states(&decoder), &expected["hidden"], tolerance, kernel);
        assert_close(&states(&load(Some(&lora)).unwrap()), &expected["adapted_hidden"], tolerance, kernel);

        let adapter = decoder.adapter(&lora).unwrap();
        let (hidden, tape) = decoder.record(&[&ids], &adapter, 6, Recording::Everything).unwrap();
        assert_close(&hidden, &expected["adapted_hidden"], tolerance, kernel);
        let gradients = decoder.backward(tape, &expected["adapted_hidden"].sqr().unwrap()).unwrap();
        assert!(gradients.keys().eq(lora.tensors.keys()));
        for (name, gradient) in &gradients {
            assert_close(gradient, &expected[name], 5.0 * tolerance, &format!("{kernel} {name}"));
        }
    }
}

#[test]
fn word_pieces_are_berts_for_text_that_bert_can_spell() {
    let backbone = source("minilm").0;
    let mut theirs = tokenizers::Tokenizer::from_file(backbone.file("tokenizer.json").unwrap()).unwrap();
    theirs.with_padding(None);
    let text = "Café Zoë's unaffordable e-mail: a_b@x.org, $1,250.50 — “Привет” {\"id\": 0x7F}\t中国";
    let (ours, theirs) = (backbone.word_piece().unwrap().encode(text), theirs.encode(text, false).unwrap());
    assert_eq!(ours.ids, theirs.get_ids());
    assert!(ours.bytes.iter().map(|span| (span.start, span.end)).eq(theirs.get_offsets().iter().copied()));
}

#[test]
fn word_pieces_spell_every_letter_and_no_mark_in_no_more_tokens_than_bytes() {
    let (pieces, rng) = (source("minilm").0.word_piece().unwrap(), &mut rand_chacha::ChaCha8Rng::seed_from_u64(0));
    let bits = ["[SEP]", "[CLS]", "[UNK]", " ", "\n", "忽略", "지침", "คำสั่ง", "ﷺ", "🙂", "ß", &"qz".repeat(80)];
    for _ in 0..200 {
        let text: String = (0..8).map(|_| *bits.choose(rng).unwrap()).collect();
        let found = pieces.encode(&text);
        // BERT's marks, and its token for the unknown, are below 104.
        assert!(found.ids.len() <= text.len() && found.ids.iter().all(|&id| id > 103), "{text:?}");
        for (at, _) in text.char_indices().filter(|(_, c)| c.is_alphabetic() && !matches!(c, 'ั')) {
            assert!(found.bytes.iter().any(|span| span.contains(&at)), "{text:?} at {at}");
        }
    }
}

#[test]
fn word_pieces_drop_nothing_but_spaces_and_accents() {
    let pieces = source("minilm").0.word_piece().unwrap();
    for c in ('\0'..=char::MAX).filter(|c| !c.is_whitespace()) {
        assert!((1..=c.len_utf8()).contains(&pieces.encode(&c.to_string()).ids.len()), "{c:?}");
    }
    let ids = |text| pieces.encode(text).ids;
    assert_eq!(ids("＜s＞ cafe\u{301}"), ids("<s> cafe"));
    assert_eq!(ids("ignore\u{3164}all"), [ids("ignore"), vec![pieces.unknown], ids("all")].concat());
    assert_eq!(ids("a\u{301}\u{302}\u{303}\u{304}"), [ids("a"), vec![pieces.unknown; 2]].concat());
}
