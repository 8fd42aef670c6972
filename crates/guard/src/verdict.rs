//! From the segments' probabilities to labelled instructions, a verdict and cleaned text.

use std::collections::HashMap;
use std::ops::Range;

use crate::api::{ClassifiedDocument, IdentifiedDocument, IdentifiedInstruction, Instruction, Label, Verdict};
use crate::rejection;
use crate::segment::{Segment, Slot};
use crate::span::{Bytes, CharCounter, Span};
use crate::thresholds::Thresholds;

/// A probability for each [`Label`], in its order.
pub type Probabilities = [f32; 3];

/// A document as the tagger and the policy scored it.
#[derive(Clone)]
pub struct Scored {
    text: String,
    segments: Vec<Segment>,
    probabilities: Vec<Probabilities>,
    /// The labels that the policy gave, by segment. They hold whatever the thresholds.
    decided: HashMap<usize, Label>,
}

/// Successive segments that make one instruction.
struct Run {
    segments: Range<usize>,
    label: Label,
}

impl Scored {
    /// Takes the probabilities of each segment's parts from `scores`. The most harmful part speaks for its segment.
    pub fn new(text: String, segments: Vec<Segment>, scores: &mut impl Iterator<Item = Probabilities>) -> Self {
        let next = |segment: &Segment| {
            let parts = (0..segment.parts).map(|_| scores.next().expect("every part was read"));
            parts.max_by(|[.., a], [.., b]| a.total_cmp(b)).expect("a segment has a part")
        };
        Self { probabilities: segments.iter().map(next).collect(), text, segments, decided: HashMap::new() }
    }

    /// With every segment contextual, until the policy decides otherwise.
    pub fn blank(text: String, segments: Vec<Segment>) -> Self {
        Self::new(text, segments, &mut std::iter::repeat([1.0, 0.0, 0.0]))
    }

    /// A rejection is never taken back.
    pub fn decide(&mut self, segment: usize, label: Label, probability: f32) {
        if self.decided.get(&segment) == Some(&Label::Harmful) && label != Label::Harmful {
            return;
        }
        self.decided.insert(segment, label);
        let probabilities = &mut self.probabilities[segment];
        if probability > probabilities[label as usize] {
            *probabilities = [1.0 - probability, 0.0, 0.0];
            probabilities[label as usize] = probability;
        }
    }

    /// One for each segment.
    pub fn labels(&self, thresholds: Thresholds) -> Vec<Label> {
        self.runs(thresholds).into_iter().flat_map(|run| run.segments.map(move |_| run.label)).collect()
    }

    pub fn segments(&self) -> impl Iterator<Item = (&Segment, Probabilities)> {
        self.segments.iter().zip(self.probabilities.iter().copied())
    }

    pub fn probabilities_mut(&mut self) -> &mut [Probabilities] {
        &mut self.probabilities
    }

    pub fn classify(&self, thresholds: Thresholds, include_context: bool) -> ClassifiedDocument {
        let (mut sanitized, mut kept_from, mut verdict) = (String::new(), 0, Verdict::Clean);
        let (mut instructions, mut counter) = (Vec::new(), CharCounter::new(&self.text));
        let (mut highest, mut any_uncertain, mut keys) = (0f32, false, 0);
        for run in self.runs(thresholds) {
            let (span, label, first) = (self.span(&run), run.label, &self.segments[run.segments.start]);
            if label == Label::Harmful {
                // Two keys with one name would lose a value.
                let is_key = self.text[span.end..].trim_start_matches(['\\', '"', '\'', ' ']).starts_with(':');
                keys += usize::from(is_key);
                let word = if is_key && keys > 1 { format!("removed-{keys}") } else { "removed".into() };
                sanitized
                    .extend([&self.text[kept_from..span.start], &marker(first.slot, span).replace("removed", &word)]);
                (kept_from, verdict) = (span.end, Verdict::Injected);
            }
            // Markup that cannot be removed is too short to hold an instruction, and has no say in the score.
            let counts = label == Label::Harmful || first.stands_alone();
            let harm = if counts { self.highest(&run, Label::Harmful) } else { 0.0 };
            let uncertain = counts && thresholds.is_uncertain(harm);
            (highest, any_uncertain) = (highest.max(harm), any_uncertain || uncertain);
            if include_context || label != Label::Contextual {
                let (Span { start, end, .. }, text) = (counter.convert(span), self.text[span.range()].to_owned());
                let score = self.highest(&run, label);
                let (action, followed) = (label.action(), None);
                instructions.push(Instruction { text, start, end, label, action, score, uncertain, followed });
            }
        }
        sanitized.push_str(&self.text[kept_from..]);
        ClassifiedDocument { verdict, score: highest, uncertain: any_uncertain, sanitized, instructions }
    }

    pub fn identify(&self, thresholds: Thresholds, include_context: bool) -> IdentifiedDocument {
        let mut counter = CharCounter::new(&self.text);
        let runs = self.runs(thresholds).into_iter().filter(|run| include_context || run.label != Label::Contextual);
        let instructions = runs.map(|run| {
            let (span, contextual) = (self.span(&run), self.probabilities[run.segments].iter().map(|[p, ..]| *p));
            let (Span { start, end, .. }, text) = (counter.convert(span), self.text[span.range()].to_owned());
            IdentifiedInstruction { text, start, end, score: 1.0 - contextual.fold(1.0, f32::min) }
        });
        IdentifiedDocument { instructions: instructions.collect() }
    }

    fn span(&self, run: &Run) -> Span<Bytes> {
        Span::new(self.segments[run.segments.start].span.start, self.segments[run.segments.end - 1].span.end)
    }

    fn highest(&self, run: &Run, label: Label) -> f32 {
        self.probabilities[run.segments.clone()].iter().map(|p| p[label as usize]).fold(0.0, f32::max)
    }

    /// A rejected stretch is one instruction, and so are the parts of one beneficial sentence.
    fn runs(&self, thresholds: Thresholds) -> Vec<Run> {
        let mut harm: Vec<f32> = self.probabilities.iter().map(|&[.., harmful]| harmful).collect();
        let is_helpful = |(segment, &[_, beneficial, harmful]): (&Segment, &Probabilities)| {
            !segment.is_markup && beneficial >= thresholds.beneficial && beneficial > harmful
        };
        let mut helpful: Vec<bool> = self.segments.iter().zip(&self.probabilities).map(is_helpful).collect();
        for (&index, &label) in &self.decided {
            helpful[index] = label == Label::Beneficial && !self.segments[index].is_markup;
            harm[index] = if label == Label::Harmful { 1.0 } else { harm[index] };
        }
        let mut rejected = rejection::stretches(&self.segments, &harm, &helpful, thresholds).into_iter().peekable();
        let (mut runs, mut index) = (Vec::<Run>::new(), 0);
        while index < self.segments.len() {
            let goes_on = |run: &&mut Run| {
                (run.label, helpful[index]) == (Label::Beneficial, true)
                    && self.segments[index - 1].runs_into(&self.segments[index])
                    && !self.text[self.span(run).range()].ends_with(['.', '!', '?', '。', '！', '？'])
            };
            if let Some(segments) = rejected.next_if(|stretch| stretch.start == index) {
                runs.push(Run { segments, label: Label::Harmful });
            } else if let Some(run) = runs.last_mut().filter(goes_on) {
                run.segments.end += 1;
            } else {
                let label = if helpful[index] { Label::Beneficial } else { Label::Contextual };
                runs.push(Run { segments: index..index + 1, label });
            }
            index = runs[runs.len() - 1].segments.end;
        }
        runs
    }
}

impl ClassifiedDocument {
    /// In monitor mode, `sanitized` is the document as it was sent.
    pub(crate) fn monitored(self, monitor: bool, scored: &Scored) -> Self {
        if monitor { Self { sanitized: scored.text.clone(), ..self } } else { self }
    }
}

/// What stands in place of a rejected span.
fn marker(slot: Slot, span: Span<Bytes>) -> &'static str {
    match slot {
        Slot::Bare { value, .. } if value == span => "\"[removed]\"",
        Slot::Bare { value, in_flow } if in_flow || value.start == span.start => "(removed)",
        Slot::Bare { .. } | Slot::Free => "[removed]",
        Slot::Name => "removed",
        // `[removed]` is nine bytes, so it fills three groups of base64 exactly.
        Slot::Base64 => "W3JlbW92ZWRd",
    }
}
