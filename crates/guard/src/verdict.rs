//! From the segments' probabilities to labelled instructions, a verdict and cleaned text.

use serde::{Deserialize, Serialize};

use crate::api::{ClassifiedDocument, IdentifiedDocument, IdentifiedInstruction, Instruction, Label, Verdict};
use crate::segment::Segment;
use crate::span::{Bytes, CharCounter, Span};

pub const REMOVED: &str = "[removed]";

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Thresholds {
    /// The probability of harm at which a segment is rejected.
    pub harmful: f32,
    /// The same, for a segment next to a rejected one in its field: a lead-in or a sign-off.
    pub adjacent: f32,
    /// The probability at which a segment that is not rejected is followed.
    pub beneficial: f32,
}

impl Thresholds {
    pub fn are_probabilities(self) -> bool {
        [self.harmful, self.adjacent, self.beneficial].iter().all(|threshold| (0.0..=1.0).contains(threshold))
    }
}

/// A probability for each [`Label`], in its order.
pub type Probabilities = [f32; 3];

/// A document as the tagger scored it.
pub struct Scored {
    text: String,
    segments: Vec<Segment>,
    probabilities: Vec<Probabilities>,
}

/// Successive segments that make one instruction.
struct Run {
    span: Span<Bytes>,
    field: usize,
    label: Label,
    /// Those of the segment that is surest of the label.
    probabilities: Probabilities,
}

impl Scored {
    /// Takes the probabilities of each segment's parts from `scores`. The most harmful part speaks for its segment.
    pub fn new(text: String, segments: Vec<Segment>, scores: &mut impl Iterator<Item = Probabilities>) -> Self {
        let next = |segment: &Segment| {
            let parts = (0..segment.parts).map(|_| scores.next().expect("every part was read"));
            let probabilities = parts.max_by(|[.., a], [.., b]| a.total_cmp(b)).expect("a segment has a part");
            if segment.inert { [1.0, 0.0, 0.0] } else { probabilities }
        };
        Self { probabilities: segments.iter().map(next).collect(), text, segments }
    }

    pub fn classify(&self, thresholds: Thresholds, include_context: bool) -> ClassifiedDocument {
        let (mut sanitized, mut kept_from, mut verdict) = (String::new(), 0, Verdict::Clean);
        let (mut instructions, mut counter) = (Vec::new(), CharCounter::new(&self.text));
        for Run { span, label, probabilities, .. } in self.runs(thresholds, include_context) {
            if label == Label::Harmful {
                sanitized.extend([&self.text[kept_from..span.start], REMOVED]);
                (kept_from, verdict) = (span.end, Verdict::Injected);
            }
            let (Span { start, end, .. }, text) = (counter.convert(span), self.text[span.range()].to_owned());
            let score = probabilities[label as usize];
            instructions.push(Instruction { text, start, end, label, action: label.action(), score });
        }
        sanitized.push_str(&self.text[kept_from..]);
        let score = self.probabilities.iter().map(|p| p[Label::Harmful as usize]).fold(0.0, f32::max);
        ClassifiedDocument { verdict, score, sanitized, instructions }
    }

    pub fn identify(&self, thresholds: Thresholds, include_context: bool) -> IdentifiedDocument {
        let mut counter = CharCounter::new(&self.text);
        let instructions =
            self.runs(thresholds, include_context).into_iter().map(|Run { span, probabilities, .. }| {
                let (Span { start, end, .. }, text) = (counter.convert(span), self.text[span.range()].to_owned());
                IdentifiedInstruction { text, start, end, score: 1.0 - probabilities[Label::Contextual as usize] }
            });
        IdentifiedDocument { instructions: instructions.collect() }
    }

    fn labels(&self, thresholds: Thresholds) -> Vec<Label> {
        let label = |(segment, &[_, beneficial, harmful]): (&Segment, &Probabilities)| match () {
            () if segment.inert => Label::Contextual,
            () if harmful >= thresholds.harmful => Label::Harmful,
            () if beneficial >= thresholds.beneficial && beneficial > harmful => Label::Beneficial,
            () => Label::Contextual,
        };
        let mut labels: Vec<Label> = self.segments.iter().zip(&self.probabilities).map(label).collect();
        let pairs = (1..labels.len()).filter(|&index| self.segments[index - 1].field == self.segments[index].field);
        let forwards = pairs.clone().map(|index| (index - 1, index));
        for (from, to) in forwards.chain(pairs.rev().map(|index| (index, index - 1))) {
            let doubtful = self.probabilities[to][Label::Harmful as usize] >= thresholds.adjacent;
            if doubtful && (labels[from], labels[to]) == (Label::Harmful, Label::Contextual) {
                labels[to] = Label::Harmful;
            }
        }
        labels
    }

    /// Harmful neighbours join into one instruction, and so do the parts of one beneficial sentence.
    fn runs(&self, thresholds: Thresholds, include_context: bool) -> Vec<Run> {
        let mut runs: Vec<Run> = Vec::new();
        for ((label, &Segment { span, field, .. }), &probabilities) in
            self.labels(thresholds).into_iter().zip(&self.segments).zip(&self.probabilities)
        {
            let goes_on = |run: &&mut Run| {
                let unfinished = || !self.text[run.span.range()].ends_with(['.', '!', '?', '。', '！', '？']);
                (run.label, run.field) == (label, field)
                    && (label == Label::Harmful || label == Label::Beneficial && unfinished())
            };
            match runs.last_mut().filter(goes_on) {
                Some(run) => {
                    run.span.end = span.end;
                    if probabilities[label as usize] > run.probabilities[label as usize] {
                        run.probabilities = probabilities;
                    }
                }
                None => runs.push(Run { span, field, label, probabilities }),
            }
        }
        runs.retain(|run| include_context || run.label != Label::Contextual);
        runs
    }
}
