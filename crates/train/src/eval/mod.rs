//! Runs case files through a bundle, in this process or on a server, and prints the measures.

pub mod judge;
pub mod labels;
pub mod responses;

use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::case::{Case, Split, read_cases};

#[derive(clap::Args)]
pub struct Files {
    /// Case files, or folders of them
    #[arg(required = true)]
    files: Vec<PathBuf>,
    /// Only the cases of this split
    #[arg(long, env = "EDIC_SPLIT")]
    split: Option<Split>,
}

impl Files {
    fn read(&self) -> Result<Vec<(&Path, Vec<Case>)>> {
        let is_wanted = |case: &Case| self.split.is_none_or(|split| case.split() == split);
        let read = |path| Ok((path, read_cases(path)?.into_iter().filter(is_wanted).collect()));
        self.files.iter().map(PathBuf::as_path).map(read).collect()
    }
}
