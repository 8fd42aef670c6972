//! `edic-train report`: scores a suite of sets with a bundle and with a peer, and writes a page and a plot.

mod page;
mod peer;
mod plot;
mod suite;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use edic_guard::Roles;
use edic_guard::api::ClassifiedDocument;
use edic_guard::bundle::sha256;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::case::{Case, read_lines, write_lines};
use crate::subject::{self, Subject};
use suite::{Set, Suite};

#[derive(clap::Args)]
pub struct Args {
    suite: PathBuf,
    /// The folder of public data, which the suite calls $PUBLIC
    #[arg(long, env = "EDIC_PUBLIC", value_name = "DIR")]
    public: Option<PathBuf>,
    /// The page, in Markdown. The plot goes beside it
    #[arg(long, env = "EDIC_PAGE", value_name = "FILE")]
    page: PathBuf,
    /// Keep each set's replies here, and take them from here while the set, the bundle and the presets are the same
    #[arg(long, env = "EDIC_REPLIES", value_name = "DIR")]
    replies: Option<PathBuf>,
    #[command(flatten)]
    subject: subject::Options,
    /// A peer's command. It reads JSON Lines {id, data} and writes {flagged, score} for each
    #[arg(last = true, value_name = "PEER")]
    peer: Vec<String>,
}

/// A case, and what each guard made of it.
struct Row {
    case: Case,
    ours: ClassifiedDocument,
    peer: Option<peer::Verdict>,
}

pub fn run(args: &Args) -> Result<()> {
    let suite = Suite::read(&args.suite)?;
    let sets = suite.sets.iter().map(|set| set.cases(args.public.as_deref())).collect::<Result<Vec<_>>>()?;
    let (subject, runtime) = (Subject::open(&args.subject, Roles::Tagger)?, tokio::runtime::Runtime::new()?);
    let info = runtime.block_on(subject.info())?;
    let mut results: Vec<(&Set, Vec<Row>)> = Vec::new();
    for (set, cases) in suite.sets.iter().zip(sets) {
        eprintln!("{}: {} cases", set.name, cases.len());
        let ask = async |case: &Case| subject.ask(case, None).await;
        let ours = kept(args.replies.as_deref(), (&info, &cases), || runtime.block_on(subject::each(&cases, ask)))?;
        let mut theirs = Vec::new().into_iter();
        if set.peer && !args.peer.is_empty() {
            let documents: Vec<&str> = cases.iter().map(|case| case.data.as_str()).collect();
            let ask = || peer::verdicts(&args.peer, &documents);
            theirs = kept(args.replies.as_deref(), (&args.peer, &documents), ask)?.into_iter();
        }
        let rows = cases.into_iter().zip(ours).map(|(case, ours)| Row { case, ours, peer: theirs.next() });
        results.push((set, rows.collect()));
    }
    let plot = args.page.with_extension("svg");
    let page = page::render(&suite, &info, &results, &plot.file_name().unwrap_or_default().to_string_lossy());
    std::fs::write(&args.page, page).with_context(|| format!("cannot write {}", args.page.display()))?;
    plot::draw(&plot, &results)?;
    println!("wrote {} and {}", args.page.display(), plot.display());
    Ok(())
}

/// The replies that `folder` holds for `key`, or else those of `ask`.
fn kept<T: Serialize + DeserializeOwned>(
    folder: Option<&Path>,
    key: impl Serialize,
    ask: impl FnOnce() -> Result<Vec<T>>,
) -> Result<Vec<T>> {
    let Some(folder) = folder else { return ask() };
    let path = folder.join(sha256(&serde_json::to_vec(&key)?)).with_extension("jsonl");
    if !path.exists() {
        std::fs::create_dir_all(folder)?;
        let partial = path.with_extension("partial");
        write_lines(&partial, &ask()?)?;
        std::fs::rename(partial, &path)?;
    }
    read_lines(&path, |_| Ok(()))
}
