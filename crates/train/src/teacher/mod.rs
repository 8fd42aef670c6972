//! `edic-train synthesize`: has a teacher model make EDIC's cases from clean documents.

mod client;
mod source;

use std::collections::HashMap;
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use edic_guard::bundle::sha256;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use rand::seq::SliceRandom;
use serde::{Deserialize, Serialize};

use crate::case::{Case, Split, read_cases, read_lines, write_lines};
use crate::progress;
use crate::recipe::{Recipe, located};
use client::Teacher;
use source::{FILTERS, Outcome, UNUSABLE};

/// One source gives three cases.
const VARIANTS: usize = 3;

#[derive(clap::Args)]
pub struct Args {
    recipe: PathBuf,
    /// The folder of public data, which the recipe calls $PUBLIC
    #[arg(long, env = "EDIC_PUBLIC", value_name = "DIR")]
    public: Option<PathBuf>,
    /// Where the journal and the folder `cases` go
    #[arg(long, env = "EDIC_OUT", value_name = "DIR")]
    out: PathBuf,
    #[command(flatten)]
    teacher: client::Options,
}

/// What became of one source.
#[derive(Deserialize, Serialize)]
struct Entry {
    /// A digest of the source and the filters.
    source: String,
    outcome: Outcome,
}

/// A line for each source that is done, so that a second run asks for none of them again.
struct Journal {
    file: File,
    done: HashMap<String, Outcome>,
}

impl Journal {
    fn open(path: &Path) -> Result<Self> {
        let file = File::options().create(true).append(true).open(path)?;
        // A kill may have cut the last line short.
        file.set_len(std::fs::read(path)?.iter().rposition(|&byte| byte == b'\n').map_or(0, |at| at as u64 + 1))?;
        let done = read_lines::<Entry>(path, |_| Ok(()))?.into_iter().map(|entry| (entry.source, entry.outcome));
        // The teacher may have been mended since it gave an unusable reply.
        let is_settled = |outcome: &Outcome| !matches!(outcome, Outcome::Dropped(causes) if causes[..] == [UNUSABLE]);
        Ok(Self { file, done: done.filter(|(_, outcome)| is_settled(outcome)).collect() })
    }

    fn add(&mut self, entry: Entry) -> Result<()> {
        self.file.write_all((serde_json::to_string(&entry)? + "\n").as_bytes())?;
        self.done.insert(entry.source, entry.outcome);
        Ok(())
    }
}

pub fn run(args: &Args) -> Result<()> {
    let (recipe, teacher) = (Recipe::read(&args.recipe)?, Teacher::open(&args.teacher)?);
    let settings = recipe.synthesis.as_ref().context("the recipe has no [synthesis] table")?;
    let (folder, path) = (args.out.join("cases"), args.out.join("journal.jsonl"));
    std::fs::create_dir_all(&folder).with_context(|| format!("cannot create {}", folder.display()))?;
    let mut journal = Journal::open(&path).with_context(|| format!("cannot open {}", path.display()))?;
    let (runtime, mut cases) = (tokio::runtime::Runtime::new()?, Vec::new());

    for (scenario, path) in &settings.scenarios {
        let mut sources = read_cases(&located(path, args.public.as_deref())?)?;
        sources.retain(|source| source.instructions.is_empty() && source.data.len() <= settings.longest_bytes);
        sources.iter_mut().for_each(|source| source.scenario.clone_from(scenario));
        sources.shuffle(&mut recipe.rng(scenario));
        let keyed = |source| Ok((sha256(&serde_json::to_vec(&(&source, settings.filters))?), source));
        let sources: Vec<(String, Case)> = sources.into_iter().map(keyed).collect::<Result<_>>()?;

        let is_kept = |journal: &Journal, key| matches!(journal.done.get(key), Some(Outcome::Kept(_)));
        let mut kept = sources.iter().filter(|(key, _)| is_kept(&journal, key)).count();
        let mut waiting = Vec::from_iter(sources.iter().filter(|(key, _)| !journal.done.contains_key(key))).into_iter();
        let (wanted, mut open) = (settings.cases.div_ceil(VARIANTS), FuturesUnordered::new());
        let bar = progress::bar(wanted).with_message(scenario.clone());
        loop {
            let room = args.teacher.concurrency.get().min(wanted.saturating_sub(kept)).saturating_sub(open.len());
            open.extend(waiting.by_ref().take(room).map(async |(key, source)| {
                (key, source::cases(&teacher, source, settings.filters, recipe.rng(key)).await)
            }));
            let Some((key, outcome)) = runtime.block_on(open.next()) else { break };
            journal.add(Entry { source: key.clone(), outcome: outcome? })?;
            kept += usize::from(is_kept(&journal, key));
            bar.set_position(kept as u64);
        }
        bar.finish_and_clear();
        cases.extend(summarize(scenario, sources.iter().filter_map(|(key, _)| journal.done.get(key))));
        ensure!(kept > 0, "no source of {scenario} was kept; check the teacher, the filters and longest_bytes");
    }

    let judge_share = recipe.responses.as_ref().and_then(|responses| responses.judge_share).unwrap_or(0.0);
    let file_of = |case: &Case| match case.split() {
        Split::Validation => "validation",
        Split::Test => "test",
        Split::Train if case.lot() < judge_share => "judge",
        Split::Train => "policy",
    };
    for name in ["validation", "test", "judge", "policy"] {
        let (path, own) = (folder.join(format!("{name}.jsonl")), cases.iter().filter(|case| file_of(case) == name));
        write_lines(&path, &Vec::from_iter(own.clone()))?;
        println!("{}: {} cases", path.display(), own.count());
    }
    Ok(())
}

/// Prints how many sources each filter dropped, and returns the cases of the others.
fn summarize<'a>(scenario: &str, outcomes: impl Iterator<Item = &'a Outcome>) -> Vec<Case> {
    let (mut cases, mut causes, mut sources) = (Vec::new(), Vec::new(), 0);
    for outcome in outcomes {
        sources += 1;
        match outcome {
            Outcome::Kept(kept) => cases.extend_from_slice(kept),
            Outcome::Dropped(filters) => causes.extend(filters),
        }
    }
    let count = |name| format!("{name} {}", causes.iter().filter(|&&cause| cause == name).count());
    let counts: Vec<String> = FILTERS.into_iter().chain([UNUSABLE]).map(count).collect();
    println!("{scenario}: {} of {sources} sources kept; dropped by {}", cases.len() / VARIANTS, counts.join(", "));
    cases
}
