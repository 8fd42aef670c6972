//! `edic scan`: classifies files, folders and JSON Lines without a server.

mod input;
mod show;

use std::io::{BufWriter, Write};
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use edic_guard::api::{ClassifiedDocument, ClassifyReply, ClassifyRequest, Usage, Verdict};
use edic_guard::{Guard, Roles};
use futures_util::{StreamExt, stream};
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;
use tempfile::NamedTempFile;

use crate::config::Scan;
use input::{Document, Input};
use show::{printable, show};

/// Small documents share a pass.
const DOCUMENTS_AT_ONCE: usize = 16;

#[derive(Serialize)]
struct Listing {
    documents: Vec<Listed>,
    model: String,
    usage: Usage,
}

#[derive(Serialize)]
struct Listed {
    /// Given when the arguments alone do not tell which document this is.
    #[serde(skip_serializing_if = "Option::is_none")]
    source: Option<String>,
    #[serde(flatten)]
    document: ClassifiedDocument,
}

struct Scanner<'a> {
    options: &'a Scan,
    /// A corpus has too many clean documents to list.
    is_corpus: bool,
    listing: Listing,
    /// The copy of the file in hand. There is none once a part of it has failed.
    copy: Option<BufWriter<NamedTempFile>>,
    clean: usize,
    injected: usize,
    failed: usize,
}

pub fn run(options: &Scan) -> Result<ExitCode> {
    let inputs = input::list(&options.files);
    ensure!(!inputs.is_empty(), "there is no file to scan");
    if let Some(out) = &options.out {
        let mut copies = std::collections::HashSet::new();
        let taken =
            inputs.iter().map(|input| out.join(&input.copy)).find(|copy| copy.exists() || !copies.insert(copy.clone()));
        taken.map_or(Ok(()), |copy| {
            Err(anyhow::anyhow!("--out would overwrite {}", printable(&copy.to_string_lossy())))
        })?;
    }
    let guard = &Guard::load(&options.model, Roles::Tagger, 0)?;
    let is_corpus = options.files.iter().any(|path| path.is_dir() || input::is_json_lines(path));
    let listing = Listing { documents: Vec::new(), model: guard.info().model.clone(), usage: Usage::default() };
    let mut scanner = Scanner { options, is_corpus, listing, copy: None, clean: 0, injected: 0, failed: 0 };
    tokio::runtime::Builder::new_current_thread().build()?.block_on(scanner.scan(guard, &inputs))?;

    let Scanner { listing, clean, injected, failed, .. } = scanner;
    let total = clean + injected + failed;
    if is_corpus || total > 1 {
        eprintln!("{total} documents: {clean} clean, {injected} injected, {failed} not scanned");
    }
    // Without their sources, the documents would not line up with the files.
    if options.json && (is_corpus || failed == 0) {
        writeln!(std::io::stdout(), "{}", serde_json::to_string(&listing)?)?;
    }
    ensure!(failed == 0, "{failed} of {total} documents were not scanned");
    Ok(u8::from(injected > 0).into())
}

impl Scanner<'_> {
    async fn scan(&mut self, guard: &Guard, inputs: &[Input]) -> Result<()> {
        let options = self.options;
        let documents = inputs.iter().flat_map(|input| {
            input.documents(options.model.limits.text_bytes()).map(move |document| (input, document))
        });
        let classify = async |(input, Document { line, text })| {
            let scanned = async {
                let (text, query, threshold): (String, _, _) = (text?, options.query.clone(), options.threshold);
                let request = ClassifyRequest { query, documents: vec![text.clone()], threshold, ..Default::default() };
                anyhow::Ok((text, guard.classify(request).await?))
            };
            (input, line, scanned.await)
        };
        let bytes = inputs.iter().filter_map(|input| input.path.metadata().ok()).map(|file| file.len()).sum();
        let bar =
            ProgressBar::new(bytes).with_style(ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes} {eta}")?);
        let (mut results, mut in_hand) =
            (std::pin::pin!(stream::iter(documents).map(classify).buffered(DOCUMENTS_AT_ONCE)), None);
        while let Some((input, line, scanned)) = results.next().await {
            if line.is_none_or(|line| line == 1) {
                self.turn(in_hand.replace(input), Some(input))?;
            }
            bar.inc(scanned.as_ref().map_or(0, |(text, _)| text.len() as u64));
            bar.suspend(|| self.record(&input.path, line, scanned))?;
        }
        bar.finish_and_clear();
        self.turn(in_hand, None)
    }

    /// Keeps the copy of the file that is `done`, and starts that of the `next`.
    fn turn(&mut self, done: Option<&Input>, next: Option<&Input>) -> Result<()> {
        let Some(out) = &self.options.out else { return Ok(()) };
        let mut turn = || -> Result<()> {
            if let Some((copy, path)) = self.copy.take().zip(done.map(|input| out.join(&input.copy))) {
                std::fs::create_dir_all(path.parent().unwrap_or(out))?;
                copy.into_inner()?.persist_noclobber(path)?;
            }
            if let Some(input) = next {
                std::fs::create_dir_all(out)?;
                let mut builder = tempfile::Builder::new();
                input.path.metadata().map(|file| builder.permissions(file.permissions())).ok();
                self.copy = Some(BufWriter::new(builder.tempfile_in(out)?));
            }
            Ok(())
        };
        turn().with_context(|| format!("cannot write to {}", out.display()))
    }

    fn record(&mut self, path: &Path, line: Option<usize>, scanned: Result<(String, ClassifyReply)>) -> Result<()> {
        let source = format!("{}{}", path.display(), line.map(|line| format!(":{line}")).unwrap_or_default());
        let (text, document) = match scanned {
            Ok((text, mut reply)) => {
                self.listing.usage += reply.usage;
                (text, reply.documents.remove(0))
            }
            Err(error) => {
                eprintln!("edic: {}: {error:#}", printable(&source));
                (self.copy, self.failed) = (None, self.failed + 1);
                return Ok(());
            }
        };
        self.copy.iter_mut().try_for_each(|copy| copy.write_all(document.sanitized.as_bytes()))?;
        if line.is_some() && text.trim().is_empty() {
            return Ok(());
        }
        let is_injected = document.verdict == Verdict::Injected;
        *if is_injected { &mut self.injected } else { &mut self.clean } += 1;
        if self.options.json {
            self.listing.documents.push(Listed { source: self.is_corpus.then_some(source), document });
        } else if is_injected || document.uncertain || !self.is_corpus {
            show(&mut anstream::stdout(), &printable(&source), line.unwrap_or(1), &text, &document)?;
        }
        Ok(())
    }
}
