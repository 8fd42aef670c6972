//! Finds the encoded text parts of a raw MIME message.

use std::sync::LazyLock;

use mail_parser::{Encoding, MessageParser, MimeHeaders};
use regex::Regex;

use super::escape::Escaping;
use super::field::{Field, Role, amid_text};

/// The fields of a message that has such a part. Any other mail is plain text.
pub fn fields(text: &str) -> Option<Vec<Field>> {
    static ENCODED: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"(?im)^content-transfer-encoding:").unwrap());
    let message = ENCODED.is_match(text).then(|| MessageParser::new().with_mime_headers().parse(text))??;
    let mut fields: Vec<Field> = Vec::new();
    let mut parts: Vec<_> = message.parts.iter().rev().collect();
    while let Some(part) = parts.pop() {
        // The offsets in a forwarded message are those of this text, unless it was encoded as a whole.
        parts.extend(
            part.message()
                .filter(|_| part.encoding == Encoding::None)
                .iter()
                .flat_map(|inner| inner.parts.iter().rev()),
        );
        let name = part
            .content_type()
            .and_then(|kind| kind.attribute("charset"))
            .filter(|name| !name.eq_ignore_ascii_case("us-ascii"));
        let charset = name
            .and_then(|name| encoding_rs::Encoding::for_label_no_replacement(name.as_bytes()))
            .unwrap_or(encoding_rs::UTF_8);
        let escaping = match part.encoding {
            _ if !part.is_text() => continue,
            Encoding::None => continue,
            Encoding::QuotedPrintable => Escaping::QuotedPrintable(charset),
            Encoding::Base64 => Escaping::Base64(charset),
        };
        let (start, end) = (part.offset_body as usize, part.offset_end as usize);
        if text.get(start..end).is_some() && fields.last().is_none_or(|last| last.span.end <= start) {
            fields.push(Field::new(start, end, Role::Value(escaping)));
        }
    }
    (!fields.is_empty()).then(|| amid_text(fields, text.len()))
}
