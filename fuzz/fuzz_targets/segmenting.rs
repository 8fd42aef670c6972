//! The format parsers. The first byte picks the format, and the second what is rejected.
#![no_main]

mod properties;

use edic_guard::api::Format;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let [format, choices, text @ ..] = bytes else { return };
    let format = [Format::Auto, Format::Json, Format::Yaml, Format::Html][usize::from(format % 4)];
    let text = String::from_utf8_lossy(text);
    let is_json = |text: &str| serde_json::from_str::<serde_json::Value>(text).is_ok();
    if let Some(cleaned) = properties::cleaned(&text, format, *choices) {
        assert!(!matches!(format, Format::Auto | Format::Json) || !is_json(&text) || is_json(&cleaned), "{cleaned}");
    }
});
