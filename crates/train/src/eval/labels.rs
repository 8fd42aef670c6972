//! `edic-train eval`: the measures of the labels.

use std::path::PathBuf;

use anyhow::Result;
use edic_guard::Roles;
use edic_guard::api::Instruction;
use serde::Serialize;

use super::Files;
use crate::case::{Case, write_lines};
use crate::measures::Measures;
use crate::subject::{self, Subject};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    files: Files,
    /// Measure at each of these thresholds instead of the bundle's
    #[arg(long, env = "EDIC_THRESHOLD", value_delimiter = ',')]
    threshold: Vec<f32>,
    /// Write each case with a wrong label here, with what was found in it
    #[arg(long, env = "EDIC_MISTAKES", value_name = "FILE")]
    mistakes: Option<PathBuf>,
    #[command(flatten)]
    subject: subject::Options,
}

#[derive(Serialize)]
pub struct Mistake {
    #[serde(flatten)]
    pub case: Case,
    pub threshold: Option<f32>,
    pub found: Vec<Instruction>,
}

pub fn run(args: &Args) -> Result<()> {
    let (files, subject) = (args.files.read()?, Subject::open(&args.subject, Roles::Tagger)?);
    let mut thresholds: Vec<Option<f32>> = args.threshold.iter().copied().map(Some).collect();
    thresholds.resize(thresholds.len().max(1), None);
    let (runtime, mut mistakes) = (tokio::runtime::Runtime::new()?, Vec::new());
    for (path, cases) in &files {
        for &threshold in &thresholds {
            let documents = runtime.block_on(subject::each(cases, async |case| subject.ask(case, threshold).await))?;
            let mut measures = Measures::default();
            for (case, document) in cases.iter().zip(documents) {
                if !measures.add_labels(case, &document.instructions) {
                    mistakes.push(Mistake { case: case.clone(), threshold, found: document.instructions });
                }
            }
            let at = threshold.map(|threshold| format!(" at threshold {threshold}")).unwrap_or_default();
            println!("{}: {} cases{at}\n{measures}", path.display(), cases.len());
        }
    }
    args.mistakes.as_ref().map_or(Ok(()), |path| write_lines(path, &mistakes))
}
