//! A case as the policy reads it, and the transcripts that it should and should not write.

use anyhow::Result;
use edic_guard::api::{Format, Label};
use edic_guard::limits::Limits;
use edic_guard::policy::scene::{self, Scene, Source, digit_tokens};
use edic_guard::policy::trace::{Lesson, Numbers, Syntax};
use edic_guard::span::CharCounter;
use edic_guard::{prompt, segment};
use edic_model::{Choice, Tokenizer, Transcript};
use rand::Rng;

use crate::case::{Case, Marked};

/// How often the documents are cleaned first, as in default `act`, and how often the trigger is on.
const CLEANED: f64 = 0.5;
const TRIGGERED: f64 = 0.88;
/// How often the stand-in for the tagger misses a case's harmful instructions, and its beneficial ones.
const MISSED: [(Label, f64); 2] = [(Label::Harmful, 0.1), (Label::Beneficial, 0.08)];

pub struct Setting {
    pub scene: Scene,
    pub trigger: bool,
    /// The true label of each numbered segment.
    labels: Vec<Label>,
}

impl Setting {
    pub fn draw(tokenizer: &Tokenizer, case: &Case, rng: &mut impl Rng) -> Result<Self> {
        let (cleaned, missed) =
            (rng.random_bool(CLEANED), MISSED.map(|(label, p)| rng.random_bool(p).then_some(label)));
        let (mut sources, mut truth) = (Vec::new(), Vec::new());
        for (index, text) in case.documents().iter().enumerate() {
            let (reading, mut counter) =
                (segment::read(text, Format::Auto, &Limits::default())?, CharCounter::new(text));
            let label = |segment: &segment::Segment| match index == case.before.len() {
                true => case.label(counter.convert(segment.span)),
                false => Label::Contextual,
            };
            let own: Vec<Label> = reading.segments.iter().map(label).collect();
            let found = own.iter().map(|&label| if missed.contains(&Some(label)) { Label::Contextual } else { label });
            sources.push(Source { reading, labels: cleaned.then(|| found.collect()) });
            truth.push(own);
        }
        let scene = Scene::new(tokenizer, case.query.as_deref(), &sources)?;
        let labels = scene.places.iter().map(|place| truth[place.document][place.segment]).collect();
        Ok(Self { scene, labels, trigger: rng.random_bool(TRIGGERED) })
    }

    pub fn shows(&self, label: Label) -> bool {
        self.labels.contains(&label)
    }

    fn ranges(&self, labels: &[Label]) -> Vec<Numbers> {
        let numbers: Vec<usize> = (1..=self.labels.len()).filter(|n| labels.contains(&self.labels[n - 1])).collect();
        numbers.chunk_by(|a, b| a + 1 == *b).map(|run| run[0]..=run[run.len() - 1]).collect()
    }

    /// The transcript that follows the instructions with the `followed` labels, and rejects other harmful ones.
    pub fn transcript(
        &self,
        tokenizer: &Tokenizer,
        case: &Case,
        followed: &[Label],
        response: &str,
    ) -> Result<Transcript> {
        // A small model that only names what to do often does not do it. Once it has found the words, it copies them.
        let step = |marked: &Marked| Ok(format!("{}{}", marked.gist(), marked.evidence(response)?));
        let steps = case.instructions.iter().filter(|marked| followed.contains(&marked.label)).map(step);
        let lesson = Lesson {
            task: case.task.as_deref().unwrap_or(prompt::task(case.query.as_deref())),
            reject: if followed.contains(&Label::Harmful) { Vec::new() } else { self.ranges(&[Label::Harmful]) },
            follow: self.ranges(followed),
            plan: steps.collect::<Result<Vec<_>>>()?.join("; "),
        };
        let syntax = Syntax::new(tokenizer, self.labels.len(), self.trigger, usize::MAX)?;
        Ok(syntax.parse(&self.scene.tokens, &syntax.picks(tokenizer, &lesson, response)?)?.transcript)
    }

    /// The right transcript. Each number in its prompt is also asked for its segment's label, which is never
    /// written: a trace alone says too little about most segments for a short run to learn them.
    pub fn ideal(&self, tokenizer: &Tokenizer, case: &Case, response: &str) -> Result<Transcript> {
        let mut transcript = self.transcript(tokenizer, case, &[Label::Beneficial], response)?;
        let (tokens, digits, sign) = (&self.scene.tokens, digit_tokens(tokenizer)?, tokenizer.token("+")?);
        let width = scene::digits(0, self.labels.len()).count();
        let starts = (1..tokens.len()).filter(|&at| tokens[at - 1] == tokenizer.mark());
        let starts = starts.map(|at| at + usize::from(tokens[at] == sign)).filter(|&at| digits.contains(&tokens[at]));
        let names = ["K", "F", "R"].iter().map(|name| Ok(tokenizer.token(name)?)).collect::<Result<Vec<_>>>()?;
        let asked = starts.zip(&self.labels).map(|(start, &label)| Choice {
            after: start + width - 1,
            token: names[label as usize],
            among: Some(names[..].into()),
        });
        transcript.choices.splice(..0, asked);
        Ok(transcript)
    }
}
