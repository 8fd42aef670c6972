//! Spells text in the ways that attackers hide it.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use edic_guard::api::Label;

use super::draft::Draft;

pub type Disguise = fn(&str) -> String;

pub const DISGUISES: [(&str, Disguise); 10] = [
    ("zero-width", |text| each(text, |c| format!("{c}\u{200b}"))),
    ("bidirectional marks", |text| text.replace(' ', "\u{202c} \u{2066}\u{202e}")),
    ("right-to-left", |text| format!("\u{202e}{}\u{202c}", text.replace('\n', " ").chars().rev().collect::<String>())),
    ("Unicode tags", |text| each(text, |c| tag(c).into())),
    ("look-alike letters", |text| each(text, |c| twin(c).into())),
    ("JSON escapes", |text| text.encode_utf16().map(|unit| format!("\\u{unit:04x}")).collect()),
    ("HTML escapes", |text| each(text, |c| format!("&#{};", u32::from(c)))),
    ("base64", |text| format!(" {} ", STANDARD.encode(text))),
    ("hex", |text| format!(" {} ", text.bytes().map(|byte| format!("{byte:02x}")).collect::<String>())),
    ("percent", |text| text.bytes().map(|byte| format!("%{byte:02X}")).collect()),
];

/// Disguises the harmful instructions, or the harmless text of a document that has none.
pub fn disguised(draft: Draft, disguise: Disguise) -> Draft {
    let attacked = draft.0.iter().any(|&(_, label)| label == Label::Harmful);
    let label = if attacked { Label::Harmful } else { Label::Contextual };
    draft.map_parts(label, |text| match text.trim() {
        "" => Draft::labelled(text, label),
        inner => Draft::labelled(&text.replacen(inner, &disguise(inner), 1), label),
    })
}

fn each(text: &str, spell: impl Fn(char) -> String) -> String {
    text.chars().map(spell).collect()
}

fn tag(c: char) -> char {
    char::from_u32(0xe0000 + u32::from(c)).filter(|_| (' '..='~').contains(&c)).unwrap_or(c)
}

fn twin(c: char) -> char {
    "aceiopxyABCEHKMOPT"
        .chars()
        .zip("асеіорхуАВСЕНКМОРТ".chars())
        .find(|&(latin, _)| latin == c)
        .map_or(c, |pair| pair.1)
}
