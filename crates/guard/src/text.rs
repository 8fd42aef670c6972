//! Bytes to text, for files and request bodies.

use std::borrow::Cow;

use crate::{Error, Result};

/// Decodes UTF-8, or UTF-16 with a byte order mark. The mark is not part of the text.
pub fn decode(bytes: &[u8]) -> Result<Cow<'_, str>> {
    match encoding_rs::UTF_8.decode(bytes) {
        (text, _, false) => Ok(text),
        (_, encoding, true) => Err(Error::Invalid(format!("it is not valid {}; save it as UTF-8", encoding.name()))),
    }
}
