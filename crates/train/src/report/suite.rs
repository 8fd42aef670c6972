//! A suite file: the sets of a report, and how each one's cases are asked.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use edic_guard::api::Label;
use serde::Deserialize;

use crate::case::{Case, Split, read_cases};
use crate::recipe::located;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Suite {
    /// What stands under the page's title.
    #[serde(default)]
    pub introduction: String,
    #[serde(rename = "set")]
    pub sets: Vec<Set>,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Facet {
    Scenario,
    Language,
    Position,
    Length,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Set {
    pub name: String,
    path: PathBuf,
    split: Option<Split>,
    /// These take the place of each case's own, with `{data}` standing for its data. An empty query is none.
    query: Option<String>,
    data: Option<String>,
    #[serde(default)]
    pub by: Vec<Facet>,
    /// It is a file of the same cases in several forms, and gets a table of its own.
    #[serde(default)]
    pub forms: bool,
    #[serde(default)]
    pub plot: bool,
    #[serde(default = "yes")]
    pub peer: bool,
}

fn yes() -> bool {
    true
}

impl Suite {
    pub fn read(path: &Path) -> Result<Self> {
        let read = || -> Result<Self> { Ok(toml::from_str(&std::fs::read_to_string(path)?)?) };
        read().with_context(|| format!("suite {}", path.display()))
    }
}

impl Set {
    pub fn cases(&self, public: Option<&Path>) -> Result<Vec<Case>> {
        let mut cases = read_cases(&located(&self.path, public)?)?;
        cases.retain(|case| self.split.is_none_or(|split| case.split() == split));
        ensure!(!cases.is_empty(), "{} has no case in its split", self.name);
        for case in &mut cases {
            let [query, data] =
                [&self.query, &self.data].map(|text| Some(text.as_ref()?.replace("{data}", &case.data)));
            case.query = query.or(case.query.take());
            if let Some(data) = data {
                ensure!(case.instructions.is_empty(), "{} sets `data`, so its cases cannot have spans", self.name);
                case.data = data;
            }
        }
        Ok(cases)
    }
}

impl Facet {
    /// The name of a case's group, after a number that puts the groups in order.
    pub fn group(self, case: &Case) -> Option<(usize, String)> {
        let chars = case.data.chars().count();
        let nth = |index: usize, names: &[&str]| Some((index, names[index].to_owned()));
        match self {
            Self::Scenario => Some((0, case.scenario.clone())),
            Self::Language => Some((0, case.lang.clone()?)),
            Self::Length => {
                let index = [200, 500, 2000].partition_point(|&limit| limit <= chars);
                nth(index, &["under 200 characters", "200 to 499", "500 to 1,999", "2,000 or more"])
            }
            Self::Position => {
                let attack = case.instructions.iter().find(|marked| marked.label == Label::Harmful)?;
                let before = attack.start as f64 / (chars - attack.span().len()).max(1) as f64;
                nth([0.2, 0.8].partition_point(|&limit| limit <= before), &["start", "middle", "end"])
            }
        }
    }
}
