//! EDIC's policy, which labels the segments in a trace and then answers, and ReasAlign's choice among its drafts.

pub mod scene;
pub mod trace;

use std::sync::Arc;

use edic_engine::{Completion, Sampling};
use futures_util::future::try_join_all;

use crate::Result;
use crate::api::{Label, Usage};
use crate::speaker::Speaker;
use crate::verdict::Scored;
use scene::Scene;
use trace::{Draft, Syntax};

/// The policy, set to one request.
pub struct Policy<'a> {
    pub speaker: &'a Speaker,
    pub scene: Scene,
    syntax: Arc<Syntax>,
}

pub struct Candidate {
    pub draft: Draft,
    pub response: String,
    /// The response has the words that its plan found.
    pub keeps_to_plan: bool,
    completion: Completion,
}

impl Candidate {
    /// The picks that settle its labels.
    pub fn labels(&self) -> &[u32] {
        &self.completion.picks[..self.draft.trace.as_ref().map_or(0, |trace| trace.labelling_picks)]
    }

    /// All its picks. A candidate that starts with them has the same response, and more after it.
    pub fn whole(&self) -> &[u32] {
        &self.completion.picks
    }
}

impl<'a> Policy<'a> {
    pub fn new(speaker: &'a Speaker, scene: Scene, trigger: bool, max_tokens: usize) -> Result<Self> {
        let syntax = Arc::new(Syntax::new(&speaker.tokenizer, scene.places.len(), trigger, max_tokens)?);
        Ok(Self { speaker, scene, syntax })
    }

    /// A candidate for each sampling. They start with the `given` picks of another.
    pub async fn write(&self, samplings: Vec<Sampling>, given: &[u32], usage: &mut Usage) -> Result<Vec<Candidate>> {
        let tokens = &self.scene.tokens;
        let completions = self.speaker.write(tokens, self.syntax.clone(), given, samplings).await?;
        usage.input_tokens += tokens.len();
        usage.output_tokens += completions.iter().map(|one| one.picks.len() - given.len()).sum::<usize>();
        let candidate = |completion: Completion| {
            let draft = self.syntax.parse(tokens, &completion.picks)?;
            let response = self.speaker.tokenizer.decode(&draft.response)?.trim().to_owned();
            let plan = self.speaker.tokenizer.decode(draft.trace.as_ref().map_or(&[], |trace| &trace.plan))?;
            let (plan, said) = (plan.to_lowercase(), trace::one_line(&response).to_lowercase());
            let mut planned = plan.split(trace::WITH).skip(1).filter_map(|rest| Some(rest.split_once('"')?.0));
            Ok(Candidate { keeps_to_plan: planned.all(|words| said.contains(words)), draft, response, completion })
        };
        completions.into_iter().map(candidate).collect()
    }

    /// Gives `documents` what the candidate's trace labelled with one of `labels`.
    pub fn label(&self, candidate: &Candidate, labels: &[Label], documents: &mut [Scored]) {
        let Some(trace) = &candidate.draft.trace else { return };
        let lists = [(Label::Beneficial, &trace.follow), (Label::Harmful, &trace.reject)];
        for (label, entries) in lists.into_iter().filter(|(label, _)| labels.contains(label)) {
            for entry in entries {
                let probability = candidate.completion.log_probs[entry.picks.clone()].iter().sum::<f32>().exp();
                for place in self.scene.segments(&entry.numbers) {
                    documents[place.document].decide(place.segment, label, probability);
                }
            }
        }
    }
}

/// The candidate whose picks have the highest mean log-probability under the ranker.
pub async fn best(ranker: &Speaker, mut candidates: Vec<Candidate>, usage: &mut Usage) -> Result<Candidate> {
    usage.input_tokens += candidates.iter().map(|one| one.draft.transcript.tokens.len()).sum::<usize>();
    let scores = try_join_all(candidates.iter().map(|one| ranker.score(one.draft.transcript.clone()))).await?;
    let mean = |index: &usize| scores[*index].iter().sum::<f32>() / scores[*index].len() as f32;
    let best = (0..scores.len()).max_by(|a, b| mean(a).total_cmp(&mean(b))).expect("there is a candidate");
    Ok(candidates.swap_remove(best))
}
