//! Scores every segment of a request's documents. The screen reads all of them, and the tagger those that it doubts.

use std::sync::Arc;
use std::time::Instant;

use crate::Result;
use crate::api::Format;
use crate::blocking::{process, text_bytes};
use crate::cache::Memory;
use crate::labeller::{Labeller, Plan};
use crate::limits::Limits;
use crate::segment::{self, Reading};
use crate::thresholds::Doubt;
use crate::verdict::{Probabilities, Scored};
use crate::window::Framing;

pub struct Tagger {
    /// It reads everything.
    pub first: Labeller,
    /// It reads what the first doubts.
    pub second: Option<(Labeller, Doubt)>,
}

/// What no model has scored would be rejected.
const UNREAD: Probabilities = [0.0, 0.0, 1.0];
/// The screen's score for what it cannot spell. It is doubted, and leaves the label to the tagger.
const UNDECIDED: Probabilities = [1.0 / 3.0; 3];

#[derive(Clone, Copy)]
pub enum Purpose {
    /// Labels at this threshold of harm.
    Request(f32),
    /// A test of the models, with a doubt of its own and no cache.
    Trial(Doubt),
}

impl Tagger {
    /// The scored documents, and how many tokens were read.
    pub async fn score(
        self: &Arc<Self>,
        query: Option<String>,
        documents: Vec<String>,
        format: Format,
        limits: Limits,
        purpose: Purpose,
    ) -> Result<(Vec<Scored>, usize)> {
        let memory = if matches!(purpose, Purpose::Request(_)) { Memory::Cached } else { Memory::Fresh };
        let (this, bytes) = (self.clone(), text_bytes(&query, &documents));
        let (documents, readings, first, prefix) = process(bytes, move || {
            let last = this.second.as_ref().map_or(&this.first, |(second, _)| second);
            let prefix = last.framing.checked_prefix(query.as_deref(), &limits)?;
            let readings = documents.iter().map(|text| segment::read(text, format, &limits));
            let readings = readings.collect::<Result<Vec<_>>>()?;
            let first =
                plan(&this.first.framing, this.first.framing.prefix(query.as_deref())?, &readings, &limits, |_, _| {
                    true
                })?;
            Ok((documents, readings, first, prefix))
        })
        .await?;
        let mut scores: Vec<_> = readings.iter().map(|reading| vec![UNREAD; reading.parts.len()]).collect();
        self.first.score(&first, memory, &mut scores, |_, found| found).await?;

        let (readings, mut tokens) = (Arc::new(readings), first.tokens());
        if let Some((model, doubt)) = &self.second {
            let doubt = match purpose {
                Purpose::Request(threshold) => doubt.around(threshold),
                Purpose::Trial(doubt) => doubt,
            };
            for (document, window) in &first.windows {
                self.first.framing.unspelled(window).for_each(|part| scores[*document][part] = UNDECIDED);
            }
            let is_doubted = |&part| doubt.holds(part);
            let doubted: Vec<Vec<bool>> = scores.iter().map(|scores| scores.iter().map(is_doubted).collect()).collect();
            let (framing, readings) = (model.framing.clone(), readings.clone());
            let second = move || plan(&framing, prefix, &readings, &limits, |document, part| doubted[document][part]);
            let second = process(bytes, second).await?;
            model.score(&second, memory, &mut scores, |first, found| doubt.joined(first, found)).await?;
            tokens += second.tokens();
        }
        let scored = documents.into_iter().zip(readings.iter()).zip(scores);
        let scored = scored
            .map(|((text, reading), scores)| Scored::new(text, reading.segments.clone(), &mut scores.into_iter()));
        Ok((scored.collect(), tokens))
    }
}

/// The windows that label the parts that are `wanted`, by document and part.
fn plan(
    framing: &Framing,
    prefix: Vec<u32>,
    readings: &[Reading],
    limits: &Limits,
    wanted: impl Fn(usize, usize) -> bool,
) -> Result<Plan> {
    let (started, mut windows, mut tokens) = (Instant::now(), Vec::new(), 0);
    for (document, reading) in readings.iter().enumerate() {
        for window in framing.windows(reading, |part| wanted(document, part))? {
            tokens += prefix.len() + window.tokens.len();
            windows.push((document, window));
        }
        limits.input_tokens().check(tokens)?;
    }
    metrics::histogram!("edic_tokenize_seconds").record(started.elapsed());
    Ok(Plan { prefix, windows })
}
