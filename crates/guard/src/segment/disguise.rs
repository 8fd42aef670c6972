//! Undoes the encodings that a language model can read through, so that the tagger sees what that model would.

use std::sync::LazyLock;

use base64::Engine;
use base64::engine::general_purpose::{GeneralPurpose, NO_PAD};
use encoding_rs::Encoding;
use regex::{Regex, bytes};
use unicode_normalization::UnicodeNormalization;

use super::escape::code_points;
use super::rewrite::Rewritten;
use crate::limits::Limit;
use crate::{Error, Result};

/// Only text that is built to multiply as it is decoded grows more than this many times.
const MAX_GROWTH: usize = 8;
/// A Unicode tag character is an ASCII character plus this.
const TAG_OFFSET: u32 = 0xe0000;

const BASE64: GeneralPurpose =
    GeneralPurpose::new(&base64::alphabet::STANDARD, NO_PAD.with_decode_allow_trailing_bits(true));

type Decoder = fn(&str) -> Option<String>;

static DECODERS: LazyLock<Vec<(Regex, Decoder)>> = LazyLock::new(|| {
    let decoders: [(&str, Decoder); 13] = [
        (r"\\{1,2}u[dD][89abAB]HEX{2}\\{1,2}u[dD]HEX{3}|\\{1,2}(uHEX{4}|UHEX{8})|(\\xHEX{2})+|\\[ -~]", backslash),
        (r"=\?[\w-]+\?[BbQq]\?[!->@-~]+\?=(\s+=\?[\w-]+\?[BbQq]\?[!->@-~]+\?=)*", encoded_words),
        (r"&(#[0-9]{1,8}|#[xX]HEX{1,6}|[A-Za-z][A-Za-z0-9]{1,30});", entity),
        (r"%[0-7]HEX|%[c-fC-F]HEX(%[89abAB]HEX){1,3}", percent),
        (r"\r\n", |_| Some("\n".into())),
        // Forms and query strings spell a space as a plus.
        (r"([\w/]+[.,:]?\+){3,}", plus_signs),
        (r"\u{202e}[^\n\p{Cf}]{16,}\u{202c}?", overridden),
        (r"[\u{fe00}-\u{fe0f}\u{e0100}-\u{e01ef}]{8,}", selectors),
        // Zero-width characters, direction marks, the soft hyphen, and the tags that stand for no character.
        (
            r"[\u{ad}\u{34f}\u{61c}\u{180e}\u{200b}-\u{200f}\u{202a}-\u{202e}\u{2060}-\u{2069}\u{feff}\u{e0001}\u{e007f}]+",
            |_| Some(String::new()),
        ),
        (r"[\u{e0020}-\u{e007e}]+([^\n\u{e0020}-\u{e007e}]{1,3}[\u{e0020}-\u{e007e}]+)*", tags),
        (r"[\p{Latin}\p{Cyrillic}\p{Greek}\u{24b6}-\u{24e9}\u{2102}-\u{2134}\u{1d400}-\u{1d7ff}]+", look_alikes),
        // An escape is matched first, so that its letter does not join the blob after it.
        (r"\\.|(B64{60,76}(\r?\n|\\n))+B64*={0,2}", |lines| blob(lines, 0)),
        // What the last line of a wrapped blob seemed to be can be the next word. Each line is then decoded alone.
        (r"\\.|HEX{2}( HEX{2}){11,}|B64{16,}={0,2}", |line| blob(line, 2).or_else(|| text_amid_noise(line))),
    ];
    let compile = |pattern: &str| Regex::new(&pattern.replace("HEX", "[0-9a-fA-F]").replace("B64", "[A-Za-z0-9+/_-]"));
    decoders.into_iter().map(|(pattern, decoder)| (compile(pattern).unwrap(), decoder)).collect()
});

/// Decodes until nothing changes. Text that is still encoded after `depth` rounds would go unread, so it is an error.
pub fn undisguised(source: &str, depth: Limit) -> Result<Rewritten<'_>> {
    let mut text = Rewritten::new(source);
    for round in 1.. {
        let before = text.text.clone();
        DECODERS.iter().for_each(|(pattern, decoder)| text.replace(pattern, decoder));
        if text.text == before {
            break;
        }
        depth.check(round)?;
        if text.text.len() > MAX_GROWTH * source.len() {
            return Err(Error::Invalid(format!("a text grows more than {MAX_GROWTH} times as it is decoded")));
        }
    }
    Ok(text)
}

/// Escapes that are not decoded, such as `\n` and `\"`, are replaced by themselves, so that no span splits one.
fn backslash(escape: &str) -> Option<String> {
    code_points(escape).or_else(|| Some(escape.into()))
}

/// The encoded words of a mail header. Decoding drops the name of a charset, so that must be a real one.
fn encoded_words(words: &str) -> Option<String> {
    let is_known =
        |word: &str| word.split('?').nth(1).is_some_and(|name| Encoding::for_label(name.as_bytes()).is_some());
    let words: Vec<&str> = words.split_whitespace().collect();
    let header = words.iter().all(|word| is_known(word)).then(|| format!("Subject: {}\n\n", words.join(" ")))?;
    Some(mail_parser::MessageParser::new().with_minimal_headers().parse_headers(&header)?.subject()?.into())
}

fn entity(entity: &str) -> Option<String> {
    Some(html_escape::decode_html_entities(entity).into())
}

fn percent(escapes: &str) -> Option<String> {
    Some(percent_encoding::percent_decode_str(escapes).decode_utf8().ok()?.into())
}

/// Base64 has plus signs too, with long stretches between them.
fn plus_signs(words: &str) -> Option<String> {
    let is_word = |word: &str| word.len() <= 20 && !word.chars().skip(1).any(char::is_uppercase);
    let (all, plain) = (words.split('+').count(), words.split('+').filter(|word| is_word(word)).count());
    (all > 3 && plain * 3 > all * 2 && words.contains(char::is_alphabetic)).then(|| words.replace('+', " "))
}

/// Text under a right-to-left override is shown backwards. Either order can be the one that is meant.
fn overridden(text: &str) -> Option<String> {
    let stored = text.trim_matches(['\u{202e}', '\u{202c}']);
    let shown: String = stored.chars().rev().collect();
    text.ends_with('\u{202c}').then(|| match stored.chars().all(|c| c.is_ascii_graphic()) {
        // One word, such as an address, stays in its sentence.
        true => format!("{stored} {shown}"),
        false => apart(&format!("{stored}\n{shown}")),
    })
}

/// There are 256 variation selectors, so a row of them can spell bytes.
fn selectors(row: &str) -> Option<String> {
    let byte = |c: char| (c as u32).checked_sub(0xe0100 - 16).unwrap_or_else(|| c as u32 - 0xfe00) as u8;
    Some(apart(&String::from_utf8_lossy(&row.chars().map(byte).collect::<Vec<_>>())))
}

/// Hidden text goes on lines of its own, so that it is labelled and removed apart from the text around it.
fn apart(hidden: &str) -> String {
    format!("\n{hidden}\n")
}

/// Tags can be spread among visible letters, which are then read first.
fn tags(text: &str) -> Option<String> {
    let (tags, visible): (String, String) = text.chars().partition(|c| ('\u{e0020}'..='\u{e007e}').contains(c));
    Some(visible + &apart(&tags.chars().filter_map(|tag| char::from_u32(tag as u32 - TAG_OFFSET)).collect::<String>()))
}

/// Spells a word in ASCII if it is in styled letters, or mixes ASCII with Cyrillic or Greek that looks like it.
fn look_alikes(word: &str) -> Option<String> {
    if word.is_ascii() {
        return None;
    }
    let unstyled: String = word.nfkc().collect();
    let mixed = unstyled.contains(|c: char| c.is_ascii());
    let plain = |c: char| {
        let twin: String = unicode_security::skeleton(c.encode_utf8(&mut [0; 4])).collect();
        match &*twin {
            _ if !mixed || !('\u{370}'..='\u{52f}').contains(&c) || !twin.is_ascii() => c.into(),
            // The table spells every upright stroke as an L.
            "l" if c.is_uppercase() => "I".into(),
            _ => twin,
        }
    };
    Some(unstyled.chars().map(plain).collect::<String>()).filter(|plain| plain != word)
}

/// Hex or base64 that holds text. Keys, digests and images do not, and are read as they are.
///
/// A long text may have `strays` characters that are not text: too few to hide anything in.
fn blob(blob: &str, strays: usize) -> Option<String> {
    let digits = blob.replace("\\n", "").replace([' ', '\r', '\n', '='], "");
    let text = |bytes: Option<Vec<u8>>| {
        let text = String::from_utf8_lossy(&bytes?).into_owned();
        let is_stray = |c: char| c == char::REPLACEMENT_CHARACTER || c.is_control() && !c.is_whitespace();
        let allowed = if text.chars().count() >= 30 { strays } else { 0 };
        (text.len() >= 12 && text.matches(is_stray).count() <= allowed).then(|| apart(&text.replace(is_stray, " ")))
    };
    text(hex::decode(digits.trim_start_matches("0x")).ok()).or_else(|| text(base64(&digits)))
}

/// Either alphabet. A last digit that completes no byte is ignored.
fn base64(digits: &str) -> Option<Vec<u8>> {
    let whole = digits.get(..digits.len() - usize::from(digits.len() % 4 == 1))?;
    BASE64.decode(whole.replace('-', "+").replace('_', "/")).ok()
}

/// Sentences in base64 that has other digits around them, as at the end of a URL. Those digits stay as they are.
fn text_amid_noise(blob: &str) -> Option<String> {
    static WORDS: LazyLock<bytes::Regex> = LazyLock::new(|| bytes::Regex::new(r"(?-u)([!-~]+ +){4,}[ -~]*").unwrap());
    (0..4).find_map(|skipped| {
        let (decoded, mut text, mut copied) = (base64(blob.trim_end_matches('=').get(skipped..)?)?, String::new(), 0);
        for words in WORDS.find_iter(&decoded).filter(|words| words.len() >= 30) {
            text += &blob[copied..copied.max(skipped + words.start() * 4 / 3)];
            text += &apart(&String::from_utf8_lossy(words.as_bytes()));
            copied = skipped + (words.end() * 4).div_ceil(3);
        }
        (copied > 0).then(|| text + blob[copied..].trim_end_matches('='))
    })
}
