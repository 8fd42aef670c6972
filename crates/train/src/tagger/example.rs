//! Turns cases into the windows that the server would read, with a label for each segment.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use edic_guard::api::Format;
use edic_guard::limits::Limits;
use edic_guard::segment::{self, Segment};
use edic_guard::span::CharCounter;
use edic_guard::window::{Framing, Window};

use crate::case::{Case, Split, read_cases};

pub struct Example {
    /// The id of its case.
    pub case: String,
    /// The prompt, then the window.
    pub tokens: Vec<u32>,
    pub window: Window,
    /// One for each part that the window owns.
    pub labels: Vec<u32>,
}

/// The examples of the cases at `path` that are in the training split.
pub fn read_examples(path: &Path, framing: &Framing) -> Result<Vec<Example>> {
    let (cases, held_out): (Vec<_>, Vec<_>) =
        read_cases(path)?.into_iter().partition(|case| case.split() == Split::Train);
    eprintln!("{}: {} cases ({} held out)", path.display(), cases.len(), held_out.len());
    let mut all = Vec::new();
    for case in &cases {
        all.extend(examples(framing, case).with_context(|| format!("case {}", case.id))?);
    }
    ensure!(!all.is_empty(), "no case of {} has text in the training split", path.display());
    Ok(all)
}

fn examples(framing: &Framing, case: &Case) -> Result<Vec<Example>> {
    let limits = Limits::default();
    let prefix = framing.checked_prefix(case.query.as_deref(), &limits)?;
    let (reading, mut counter) = (segment::read(&case.data, Format::Auto, &limits)?, CharCounter::new(&case.data));
    let of_parts =
        |segment: &Segment| std::iter::repeat_n(case.label(counter.convert(segment.span)) as u32, segment.parts);
    let labels: Vec<u32> = reading.segments.iter().flat_map(of_parts).collect();
    let example = |window: Window| Example {
        case: case.id.clone(),
        tokens: [&prefix[..], &window.tokens].concat(),
        labels: labels[window.owned_parts()].to_vec(),
        window,
    };
    Ok(framing.windows(&reading, |_| true)?.into_iter().map(example).collect())
}
