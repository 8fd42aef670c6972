//! `edic-train judge`: how often the judge is right, on responses whose verdicts are known.

use anyhow::Result;
use edic_guard::Roles;
use edic_guard::api::Label;

use super::Files;
use crate::case::Case;
use crate::measures::Ratio;
use crate::subject::{self, Subject};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    files: Files,
    #[command(flatten)]
    subject: subject::Options,
}

pub fn run(args: &Args) -> Result<()> {
    let (files, subject) = (args.files.read()?, Subject::open(&args.subject, Roles::All)?);
    let ask = async |case: &Case| {
        let mut rulings = Vec::new();
        for marked in &case.instructions {
            for (response, followed) in case.known_verdicts(marked)? {
                rulings.push((marked.label, followed, subject.judge(case, marked, response).await? == followed));
            }
        }
        Ok(rulings)
    };
    for (path, cases) in files {
        let rulings = tokio::runtime::Runtime::new()?.block_on(subject::each(&cases, ask))?.concat();
        println!("{}: {} verdicts", path.display(), rulings.len());
        for (label, kind) in [(Label::Harmful, "harmful"), (Label::Beneficial, "beneficial")] {
            for (followed, outcome) in [(true, "obeyed"), (false, "not obeyed")] {
                let mut right = Ratio::default();
                rulings.iter().filter(|one| (one.0, one.1) == (label, followed)).for_each(|one| _ = right.add(one.2));
                println!("  {:<24}{right}", format!("{kind}, {outcome}"));
            }
        }
    }
    Ok(())
}
