//! The trace's parser. The first two bytes are the number of segments, and each other byte makes one pick.
#![no_main]

use std::sync::LazyLock;

use edic_engine::{Grammar, Walk, Wanted};
use edic_guard::policy::trace::Syntax;
use edic_model::Tokenizer;

const TOKENIZER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../crates/model/tests/fixtures/qwen3/tokenizer.json");

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    static SHARED: LazyLock<Tokenizer> = LazyLock::new(|| Tokenizer::read(TOKENIZER.as_ref()).unwrap());
    let [high, low, bytes @ ..] = bytes else { return };
    let last = usize::from(u16::from_be_bytes([*high, *low]));
    let (syntax, mut picks) = (Syntax::new(&SHARED, last, true, 4).unwrap(), Vec::new());
    // As tokens, the bytes are mostly not allowed, which is an error and no panic.
    syntax.parse(&[1], &Vec::from_iter(bytes.iter().map(|&byte| u32::from(byte)))).ok();

    let mut bytes = bytes.iter().copied().chain(std::iter::repeat(0));
    while let (Err(Wanted(among)), Some(byte)) = (syntax.walk(&mut Walk::new(&[1], &picks)), bytes.next()) {
        picks.push(among.map_or(u32::from(byte) + 4, |among| among[usize::from(byte) % among.len()]));
    }
    let draft = syntax.parse(&[1], &picks).unwrap();
    assert!(draft.transcript.tokens.len() <= 1 + syntax.longest());
    let trace = draft.trace.unwrap();
    for entry in trace.reject.iter().chain(&trace.follow) {
        assert!([1, *entry.numbers.start(), *entry.numbers.end(), last].is_sorted());
    }
    assert!(trace.text(&SHARED, true).unwrap().lines().count() <= 4);
});
