//! What must hold for any text.

use edic_guard::api::{Format, Verdict};
use edic_guard::segment::{MAX_PART_BYTES, read};
use edic_guard::verdict::Scored;

/// Rejects the parts that the bits of `choices` pick, and returns the cleaned text if the input is within the limits.
pub fn cleaned(text: &str, format: Format, choices: u8) -> Option<String> {
    let reading = read(text, format, &Default::default()).ok()?;
    assert!(reading.parts.iter().all(|part| (1..=MAX_PART_BYTES).contains(&reading.text[part.range()].len())));
    assert!(reading.parts.is_sorted_by(|a, b| a.end <= b.start));
    assert!(reading.segments.is_sorted_by(|a, b| a.span.end <= b.span.start));
    let mut scores = (0..).map(|part| if choices >> (part % 8) & 1 == 1 { [0.0, 0.0, 1.0] } else { [1.0, 0.0, 0.0] });
    let has_text = reading.segments.iter().any(|segment| !segment.is_markup);
    let document = Scored::new(text.into(), reading.segments, &mut scores).classify(Default::default(), true);

    let chars: Vec<char> = text.chars().collect();
    assert!(document.instructions.iter().all(|found| found.text == String::from_iter(&chars[found.start..found.end])));
    assert!(document.verdict == Verdict::Injected || document.sanitized == text);
    assert!(document.verdict == Verdict::Injected || choices != u8::MAX || !has_text, "text could not be removed");
    Some(document.sanitized)
}
