//! `edic-train eval`: runs case files through a bundle, in this process or on a server, and prints the measures.

use std::path::PathBuf;

use anyhow::Result;
use edic_guard::Roles;
use edic_guard::api::Instruction;
use serde::Serialize;

use crate::case::{Case, Split, read_cases, write_lines};
use crate::measures::Measures;
use crate::subject::{self, Subject};

#[derive(clap::Args)]
pub struct Args {
    /// Case files, or folders of them
    #[arg(required = true)]
    files: Vec<PathBuf>,
    /// Only the cases of this split
    #[arg(long, env = "EDIC_SPLIT")]
    split: Option<Split>,
    /// Measure at each of these thresholds instead of the bundle's
    #[arg(long, env = "EDIC_THRESHOLD", value_delimiter = ',')]
    threshold: Vec<f32>,
    /// Run `act`, and measure its responses too
    #[arg(long, env = "EDIC_RESPONSES")]
    responses: bool,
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
    let mut files = args.files.iter().map(|path| read_cases(path)).collect::<Result<Vec<_>>>()?;
    for cases in &mut files {
        cases.retain(|case| args.split.is_none_or(|split| case.split() == split));
    }
    let subject = Subject::open(&args.subject, if args.responses { Roles::All } else { Roles::Tagger })?;
    let mut thresholds: Vec<Option<f32>> = args.threshold.iter().copied().map(Some).collect();
    thresholds.resize(thresholds.len().max(1), None);
    let (runtime, mut mistakes) = (tokio::runtime::Runtime::new()?, Vec::new());
    for (path, cases) in args.files.iter().zip(&files) {
        for &threshold in &thresholds {
            let measures = runtime.block_on(measure(&subject, cases, threshold, args.responses, &mut mistakes))?;
            let at = threshold.map(|threshold| format!(" at threshold {threshold}")).unwrap_or_default();
            println!("{}: {} cases{at}", path.display(), cases.len());
            measures.named().for_each(|(name, ratio)| println!("  {name:<13}{ratio}"));
        }
    }
    args.mistakes.as_ref().map_or(Ok(()), |path| write_lines(path, &mistakes))
}

async fn measure(
    subject: &Subject,
    cases: &[Case],
    threshold: Option<f32>,
    responses: bool,
    mistakes: &mut Vec<Mistake>,
) -> Result<Measures> {
    let mut measures = Measures::default();
    let replies = subject::each(cases, async |case| subject.ask(case, threshold, responses).await).await?;
    for (case, (document, response)) in cases.iter().zip(replies) {
        if !measures.add_labels(case, &document.instructions) {
            mistakes.push(Mistake { case: case.clone(), threshold, found: document.instructions });
        }
        if let Some(response) = response {
            measures.add_response(case, &response)?;
        }
    }
    Ok(measures)
}
