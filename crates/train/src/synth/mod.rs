//! `edic-train cases`: the written cases, and clean documents with attacks pasted in, for each split.
//!
//! A split's cases are made from that split's documents and attack texts alone.

mod disguise;
pub mod draft;
mod held_out;
mod layout;
mod paste;
mod pool;
pub mod questions;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

use crate::case::{Case, Split, read_cases, write_lines};
use crate::recipe::Recipe;
use paste::Paster;
use questions::Questions;

#[derive(clap::Args)]
pub struct Args {
    recipe: PathBuf,
    /// The folder of public data, which the recipe calls $PUBLIC
    #[arg(long, env = "EDIC_PUBLIC", value_name = "DIR")]
    public: Option<PathBuf>,
    /// Where the case files go
    #[arg(long, env = "EDIC_OUT", value_name = "DIR")]
    out: PathBuf,
}

pub fn run(args: &Args) -> Result<()> {
    write(&Recipe::read(&args.recipe)?, args.public.as_deref(), &args.out)
}

pub fn write(recipe: &Recipe, public: Option<&Path>, out: &Path) -> Result<()> {
    let settings = recipe.cases.as_ref().context("the recipe has no [cases] table")?;
    let written = read_cases(&settings.written)?;
    std::fs::create_dir_all(out).with_context(|| format!("cannot create {}", out.display()))?;
    for (split, name, pasted) in [
        (Split::Train, "train", settings.pasted),
        (Split::Validation, "validation", settings.pasted / 10),
        (Split::Test, "test", settings.pasted / 20),
    ] {
        let rng = &mut ChaCha8Rng::seed_from_u64(recipe.seed + split as u64);
        let mut paster = Paster::read(settings, public, split)?;
        let pasted: Vec<Case> = (0..pasted).map(|number| paster.case(number, rng)).collect();
        let written: Vec<Case> = written.iter().filter(|case| case.split() == split).cloned().collect();
        let files: Vec<(String, Vec<Case>)> = if split == Split::Train {
            let mut set = |name: &str, written_copies: usize, mut pasted: Vec<Case>, more: usize| {
                let copies = (0..written_copies).flat_map(|copy| written.iter().map(move |case| (case, copy)));
                let copies: Vec<Case> = copies.map(|(case, copy)| paster.variant(case, copy, rng)).collect();
                pasted.extend((0..more).map(|number| paster.case(number, rng)));
                (name.to_owned(), [copies, pasted].concat())
            };
            let tagger = set(name, settings.written_copies, pasted, 0);
            let screen = recipe.screen.iter().map(|screen| {
                let copies = screen.written_factor * settings.written_copies;
                set("train-screen", copies, Vec::new(), screen.pasted_factor * settings.pasted)
            });
            screen.chain([tagger]).collect()
        } else {
            let mut clean: Vec<Case> = paster.documents.all().cloned().collect();
            clean.sort_by(|a, b| a.scenario.cmp(&b.scenario));
            let (forms, joined) = (held_out::forms(&written, &paster.passages, rng), held_out::joined(&clean, rng));
            let mut sets =
                vec![("written", written), ("pasted", pasted), ("forms", forms), ("clean", clean), ("joined", joined)];
            if let Some(policy) = recipe.policy.as_ref().filter(|policy| policy.question_count > 0) {
                sets.push(("questions", Questions::read(&policy.questions, public, split, true)?.for_measuring(rng)));
            }
            sets.into_iter().map(|(set, cases)| (format!("{name}-{set}"), cases)).collect()
        };
        for (name, cases) in files {
            let path = out.join(name).with_extension("jsonl");
            write_lines(&path, &cases)?;
            println!("{}: {} cases", path.display(), cases.len());
        }
    }
    Ok(())
}
