//! Bytes to text, and the disguises. The first byte picks what is rejected.
#![no_main]

mod properties;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let [choices, text @ ..] = bytes
        && let Ok(text) = edic_guard::decode(text)
    {
        properties::cleaned(&text, edic_guard::api::Format::Text, *choices);
    }
});
