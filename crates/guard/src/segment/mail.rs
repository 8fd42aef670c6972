//! Finds the encoded text parts of a raw MIME message.

use std::sync::LazyLock;

use mail_parser::{Encoding, MessageParser};
use regex::Regex;

use super::escape::Escaping;
use super::field::{Field, Role, amid_text};

/// The fields of a message that has such a part. Any other mail is plain text.
pub fn fields(text: &str) -> Option<Vec<Field>> {
    static ENCODED: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"(?im)^content-transfer-encoding:").unwrap());
    let message = ENCODED.is_match(text).then(|| MessageParser::new().with_mime_headers().parse(text))??;
    let mut fields: Vec<Field> = Vec::new();
    for part in message.parts.iter().filter(|part| part.is_text()) {
        let escaping = match part.encoding {
            Encoding::None => continue,
            Encoding::QuotedPrintable => Escaping::QuotedPrintable,
            Encoding::Base64 => Escaping::Base64,
        };
        let (start, end) = (part.offset_body as usize, part.offset_end as usize);
        if text.get(start..end).is_some() && fields.last().is_none_or(|last| last.span.end <= start) {
            fields.push(Field::new(start, end, Role::Value(escaping)));
        }
    }
    (!fields.is_empty()).then(|| amid_text(fields, text.len()))
}
