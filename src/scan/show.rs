//! Prints what was found in a document.

use std::io::Write;

use anstyle::{AnsiColor, Style};
use anyhow::Result;
use edic_guard::api::{ClassifiedDocument, Label, Verdict};

const RED: Style = AnsiColor::Red.on_default().bold();
const GREEN: Style = AnsiColor::Green.on_default();

pub fn show(
    out: &mut impl Write,
    name: &str,
    first_line: usize,
    text: &str,
    document: &ClassifiedDocument,
) -> Result<()> {
    let (style, verdict) = if document.verdict == Verdict::Injected { (RED, "injected") } else { (GREEN, "clean") };
    let doubt = if document.uncertain { ", uncertain" } else { "" };
    writeln!(out, "{name}: {style}{verdict}{style:#} (score {:.2}{doubt})", document.score)?;
    let (mut chars, mut at, mut line) = (text.chars(), 0, first_line);
    for instruction in &document.instructions {
        let passed: String = chars.by_ref().take(instruction.start - at).collect();
        line += passed.matches(['\n', '\r']).count() - passed.matches("\r\n").count();
        at = instruction.start;
        let (style, label) = if instruction.label == Label::Harmful { (RED, "harmful") } else { (GREEN, "beneficial") };
        let text = printable(&instruction.text);
        writeln!(out, "  line {line:<4} {style}{label:<10}{style:#} {:.2}  {style}{text}{style:#}", instruction.score)?;
    }
    Ok(())
}

/// With control and invisible characters spelled out, so that scanned text cannot drive the terminal or hide.
pub fn printable(text: &str) -> String {
    // `escape_debug` would also escape quotes and backslashes, so it is given the text between them.
    const KEPT: [char; 3] = ['"', '\'', '\\'];
    let piece = |piece: &str| {
        let body = piece.strip_suffix(KEPT).unwrap_or(piece);
        format!("{}{}", body.escape_debug(), &piece[body.len()..])
    };
    text.split_inclusive(KEPT).map(piece).collect()
}
