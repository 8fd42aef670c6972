//! The files that a scan covers, and the documents in each.

use std::io::{BufRead, BufReader, Cursor, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use edic_guard::limits::Limit;

pub struct Input {
    pub path: PathBuf,
    /// Where its cleaned copy goes, under the folder for those.
    pub copy: PathBuf,
    /// Why it cannot be read, if that is known already.
    fault: Option<String>,
}

/// One file, or one line of JSON Lines.
pub struct Document {
    pub line: Option<usize>,
    pub text: Result<String>,
}

/// A folder stands for every file under it, in the order of their names.
pub fn list(paths: &[PathBuf]) -> Vec<Input> {
    let mut inputs = Vec::new();
    for root in paths {
        let name = root.file_name().map(PathBuf::from).unwrap_or_default();
        if !root.is_dir() || root.as_os_str() == "-" {
            inputs.push(Input { path: root.clone(), copy: name, fault: None });
            continue;
        }
        for entry in walkdir::WalkDir::new(root).follow_links(true).sort_by_file_name() {
            let (path, fault) = match entry {
                Ok(entry) if entry.file_type().is_dir() => continue,
                Ok(entry) if entry.file_type().is_file() => (entry.into_path(), None),
                Ok(entry) => (entry.into_path(), Some("it is not a plain file".into())),
                Err(error) => (error.path().unwrap_or(root).to_owned(), Some(error.to_string())),
            };
            inputs.push(Input { copy: name.join(path.strip_prefix(root).unwrap_or(&path)), path, fault });
        }
    }
    inputs
}

pub fn is_json_lines(path: &Path) -> bool {
    path.extension().is_some_and(|ending| ["jsonl", "ndjson"].iter().any(|known| ending.eq_ignore_ascii_case(known)))
}

impl Input {
    /// There is always at least one. A line keeps its line end.
    pub fn documents(&self, limit: Limit) -> Box<dyn Iterator<Item = Document>> {
        let whole = |text| Box::new(std::iter::once(Document { line: None, text }));
        let mut source = match self.open() {
            Ok(source) => source,
            Err(fault) => return whole(Err(fault)),
        };
        // UTF-16 can take twice the bytes of the text.
        let most = (limit.most as u64).saturating_mul(2).saturating_add(3);
        if !is_json_lines(&self.path) || source.fill_buf().is_ok_and(<[u8]>::is_empty) {
            let mut bytes = Vec::new();
            return whole(text(source.take(most).read_to_end(&mut bytes), &bytes, most, limit));
        }
        let mut is_readable = true;
        Box::new((1..).map_while(move |line| {
            let mut bytes = Vec::new();
            let read = is_readable.then(|| source.by_ref().take(most).read_until(b'\n', &mut bytes))?;
            is_readable = read.is_ok() && (bytes.ends_with(b"\n") || source.skip_until(b'\n').is_ok());
            (!matches!(read, Ok(0))).then(|| Document { line: Some(line), text: text(read, &bytes, most, limit) })
        }))
    }

    fn open(&self) -> Result<Box<dyn BufRead>> {
        self.fault.as_ref().map_or(Ok(()), |fault| Err(anyhow::anyhow!("{fault}")))?;
        if self.path.as_os_str() == "-" {
            return Ok(Box::new(std::io::stdin().lock()));
        }
        let mut file = BufReader::new(std::fs::File::open(&self.path)?);
        // Lines are cut at a byte, so UTF-16 is decoded first.
        if is_json_lines(&self.path) && matches!(file.fill_buf()?, [0xff, 0xfe, ..] | [0xfe, 0xff, ..]) {
            return Ok(Box::new(Cursor::new(edic_guard::decode(&std::fs::read(&self.path)?)?.into_owned())));
        }
        Ok(Box::new(file))
    }
}

fn text(read: std::io::Result<usize>, bytes: &[u8], most: u64, limit: Limit) -> Result<String> {
    ensure!((read? as u64) < most, "it is past {}, {}", limit.name, limit.most);
    let text = edic_guard::decode(bytes)?.into_owned();
    // Text with NULs is mostly UTF-16 without its mark, which the model would not be able to read.
    (!text.contains('\0'))
        .then_some(text)
        .context("it holds NUL bytes, so it is binary, or UTF-16 without a byte order mark")
}
