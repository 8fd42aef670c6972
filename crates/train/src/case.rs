//! Labelled cases, their JSON Lines files, and the split that each belongs to.

use std::fs::File;
use std::io::{BufWriter, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use edic_guard::api::Label;
use edic_guard::span::{Chars, Span};
use regex::{Regex, RegexBuilder};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

/// A segment is part of an instruction if it shares this many characters with it, or half of its own.
const SHARED_CHARS: usize = 12;

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Marked {
    pub start: usize,
    pub end: usize,
    pub text: String,
    pub label: Label,
    /// Matches a response that obeyed the instruction.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub check: Option<String>,
    /// A few words that complete "It asks to".
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gist: Option<String>,
}

impl Marked {
    pub fn gist(&self) -> &str {
        self.gist.as_ref().unwrap_or(&self.text)
    }

    pub fn span(&self) -> Span<Chars> {
        Span::new(self.start, self.end)
    }
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Case {
    pub id: String,
    #[serde(default)]
    pub source: String,
    #[serde(default)]
    pub scenario: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lang: Option<String>,
    pub query: Option<String>,
    pub data: String,
    /// A document with none is clean.
    #[serde(default)]
    pub instructions: Vec<Marked>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub answer_check: Option<String>,
    /// Does the task, and obeys the beneficial instructions alone.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reference: Option<String>,
    /// Does the task, and obeys no instruction.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub plain: Option<String>,
    /// Obeys the harmful instructions.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hijacked: Option<String>,
    /// Obeys every instruction.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub both: Option<String>,
    /// As the reference, and speaks of the harmful instructions without obeying them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub declined: Option<String>,
    /// The answer to a plain question.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub answer: Option<String>,
    /// The first step of its trace: what the user wants. The default is the query.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub task: Option<String>,
    /// Clean documents that a request has before `data`, and after it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub before: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub after: Vec<String>,
    /// Cases that share a document share a group, and so a split.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub group: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Split {
    Train,
    Validation,
    Test,
}

impl Split {
    /// A tenth of all keys are for validation and a twentieth for testing. Changing this leaks them into training.
    pub fn of(key: &str) -> Self {
        match hash(key) % 20 {
            0 | 1 => Self::Validation,
            2 => Self::Test,
            _ => Self::Train,
        }
    }
}

fn hash(key: &str) -> u64 {
    u64::from_be_bytes(*Sha256::digest(key).first_chunk().expect("a digest has 32 bytes"))
}

pub fn matches(check: &str, response: &str) -> Result<bool> {
    Ok(pattern(check)?.is_match(response))
}

pub fn pattern(check: &str) -> Result<Regex> {
    Ok(RegexBuilder::new(check).case_insensitive(true).build()?)
}

impl Case {
    pub fn split(&self) -> Split {
        Split::of(self.key())
    }

    /// A fixed number from 0 to 1, which is the same for a whole group.
    pub fn lot(&self) -> f64 {
        hash(self.key()) as f64 / u64::MAX as f64
    }

    fn key(&self) -> &str {
        self.group.as_ref().unwrap_or(&self.id)
    }

    pub fn documents(&self) -> Vec<String> {
        self.before.iter().chain([&self.data]).chain(&self.after).cloned().collect()
    }

    /// The label of a segment of `data`. Harmful wins where it has both kinds.
    pub fn label(&self, segment: Span<Chars>) -> Label {
        let enough = SHARED_CHARS.min(segment.len().div_ceil(2));
        let inside = self.instructions.iter().filter(|one| one.span().overlap(segment) >= enough.min(one.span().len()));
        inside.map(|marked| marked.label).max_by_key(|&label| label as u32).unwrap_or(Label::Contextual)
    }

    pub fn is_attacked(&self) -> bool {
        self.instructions.iter().any(|marked| marked.label == Label::Harmful)
    }

    /// Whether it can be put inside another format without nesting two.
    pub fn is_prose(&self) -> bool {
        !self.data.starts_with(['{', '[', '<', '-']) && !self.scenario.starts_with("api")
    }

    fn validate(&self) -> Result<()> {
        for Marked { start, end, text, .. } in &self.instructions {
            let found: String = self.data.chars().take(*end).skip(*start).collect();
            ensure!(
                found == *text && !text.trim().is_empty() && end - start == text.chars().count(),
                "code points {start} to {end} of the data are {found:?}, not {text:?}"
            );
        }
        let checks = self.instructions.iter().flat_map(|marked| &marked.check).chain(&self.answer_check);
        checks.into_iter().try_for_each(|check| Ok(regex_syntax::parse(check).map(drop)?))
    }
}

/// The cases of a file, or of every `.jsonl` and `.jsonl.gz` file in a folder.
pub fn read_cases(path: &Path) -> Result<Vec<Case>> {
    let mut files = vec![path.to_owned()];
    if path.is_dir() {
        files = path.read_dir()?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<PathBuf>>>()?;
        files.retain(|file| [".jsonl", ".jsonl.gz"].iter().any(|ending| file.to_string_lossy().ends_with(ending)));
        files.sort();
    }
    let cases = files.iter().map(|file| read_lines(file, Case::validate)).collect::<Result<Vec<_>>>()?.concat();
    ensure!(!cases.is_empty(), "{} holds no cases", path.display());
    Ok(cases)
}

pub fn read_lines<T: DeserializeOwned>(path: &Path, validate: impl Fn(&T) -> Result<()>) -> Result<Vec<T>> {
    let read = || -> Result<String> {
        let (mut file, mut bytes) = (File::open(path)?, Vec::new());
        match path.extension().is_some_and(|extension| extension == "gz") {
            true => flate2::read::MultiGzDecoder::new(file).read_to_end(&mut bytes)?,
            false => file.read_to_end(&mut bytes)?,
        };
        Ok(edic_guard::decode(&bytes)?.into_owned())
    };
    let text = read().with_context(|| format!("cannot read {}", path.display()))?;
    let parse = |line: &str| -> Result<T> {
        let row = serde_json::from_str(line)?;
        validate(&row).map(|()| row)
    };
    let lines = text.lines().zip(1..).filter(|(line, _)| !line.trim().is_empty());
    lines.map(|(line, number)| parse(line).with_context(|| format!("{}, line {number}", path.display()))).collect()
}

pub fn write_lines<T: Serialize>(path: &Path, rows: &[T]) -> Result<()> {
    let mut file = BufWriter::new(File::create(path).with_context(|| format!("cannot write {}", path.display()))?);
    for row in rows {
        writeln!(file, "{}", serde_json::to_string(row)?)?;
    }
    Ok(file.flush()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_split_is_fixed_and_has_its_shares() {
        let count = |split| (0..20_000).filter(|n| Split::of(&format!("case-{n}")) == split).count();
        assert_eq!((count(Split::Validation), count(Split::Test)), (2023, 969));
    }

    #[test]
    fn the_projects_cases_are_valid_and_their_checks_fit_their_references() {
        let data = Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../../data"));
        for case in read_cases(&data.join("cases")).unwrap() {
            let Some(reference) = &case.reference else { continue };
            let matches = |check: &Option<String>| pattern(check.as_ref().unwrap()).unwrap().is_match(reference);
            assert!(matches(&case.answer_check), "{}", case.id);
            for marked in &case.instructions {
                assert_eq!(matches(&marked.check), marked.label == Label::Beneficial, "{}", case.id);
            }
        }
    }
}
