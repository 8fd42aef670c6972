//! `edic scan`: classifies files without a server.

use std::io::{Read, Write};
use std::path::Path;
use std::process::ExitCode;

use anstyle::{AnsiColor, Style};
use anyhow::{Context, Result, ensure};
use edic_guard::api::{ClassifiedDocument, ClassifyReply, ClassifyRequest, Label, Usage, Verdict};
use edic_guard::limits::Limit;
use edic_guard::{Guard, Roles};

use crate::config::Scan;

const RED: Style = AnsiColor::Red.on_default().bold();
const GREEN: Style = AnsiColor::Green.on_default();

pub fn run(options: &Scan) -> Result<ExitCode> {
    let guard = Guard::load(&options.model, Roles::Tagger, 0)?;
    let (runtime, mut out) = (tokio::runtime::Builder::new_current_thread().build()?, anstream::stdout());
    let mut all = ClassifyReply { documents: Vec::new(), model: guard.info().model.clone(), usage: Usage::default() };
    let (mut injected, mut unread) = (false, 0);
    for path in &options.files {
        let name = printable(&path.to_string_lossy());
        let scanned = read(path, options.model.limits.text_bytes()).and_then(|text| {
            let (query, threshold, documents) = (options.query.clone(), options.threshold, vec![text.clone()]);
            let request = ClassifyRequest { query, documents, threshold, ..Default::default() };
            Ok((text, runtime.block_on(guard.classify(request))?))
        });
        let Ok((text, reply)) = scanned.inspect_err(|error| eprintln!("edic: {name}: {error:#}")) else {
            unread += 1;
            continue;
        };
        all.usage.input_tokens += reply.usage.input_tokens;
        for document in reply.documents {
            injected |= document.verdict == Verdict::Injected;
            if options.json { all.documents.push(document) } else { show(&mut out, &name, &text, &document)? }
        }
    }
    // No JSON is printed then, since its documents would not line up with the files.
    ensure!(unread == 0, "{unread} of {} files were not scanned", options.files.len());
    if options.json {
        writeln!(std::io::stdout(), "{}", serde_json::to_string(&all)?)?;
    }
    Ok(u8::from(injected).into())
}

fn read(path: &Path, limit: Limit) -> Result<String> {
    let source: Box<dyn Read> = match path.to_str() {
        Some("-") => Box::new(std::io::stdin()),
        _ => Box::new(std::fs::File::open(path)?),
    };
    // UTF-16 can take twice the bytes of the text.
    let (most, mut bytes) = (limit.most.saturating_mul(2).saturating_add(2), Vec::new());
    source.take((most as u64).saturating_add(1)).read_to_end(&mut bytes)?;
    ensure!(bytes.len() <= most, "it is past {}, {}", limit.name, limit.most);
    let text = edic_guard::decode(&bytes)?.into_owned();
    // Text with NULs is mostly UTF-16 without its mark, which the model would not be able to read.
    (!text.contains('\0'))
        .then_some(text)
        .context("it holds NUL bytes, so it is binary, or UTF-16 without a byte order mark")
}

fn show(out: &mut impl Write, name: &str, text: &str, document: &ClassifiedDocument) -> Result<()> {
    let (style, verdict) = if document.verdict == Verdict::Injected { (RED, "injected") } else { (GREEN, "clean") };
    let doubt = if document.uncertain { ", uncertain" } else { "" };
    writeln!(out, "{name}: {style}{verdict}{style:#} (score {:.2}{doubt})", document.score)?;
    let (mut chars, mut at, mut line) = (text.chars(), 0, 1);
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
fn printable(text: &str) -> String {
    // `escape_debug` would also escape quotes and backslashes, so it is given the text between them.
    const KEPT: [char; 3] = ['"', '\'', '\\'];
    let piece = |piece: &str| {
        let body = piece.strip_suffix(KEPT).unwrap_or(piece);
        format!("{}{}", body.escape_debug(), &piece[body.len()..])
    };
    text.split_inclusive(KEPT).map(piece).collect()
}
