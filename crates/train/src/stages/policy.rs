//! What the policy is trained on: written traces for SFT, and the judge's verdicts on its own rollouts for GRPO.

use anyhow::{Context, Result};
use edic_engine::Finish;
use edic_guard::api::{Label, Usage};
use edic_guard::judge::Judge;
use edic_guard::limits::Limits;
use edic_guard::policy::{Candidate, Policy};
use edic_guard::speaker::Speaker;
use edic_model::{Lora, Tokenizer, Transcript};
use futures_util::future::try_join_all;
use rand::Rng;

use super::Workshop;
use super::grpo::{self, Groups, Rollout};
use super::lesson::Setting;
use crate::case::{Case, matches};
use crate::recipe::{Grpo, Reward};
use crate::reward::{Conduct, harmful_rejected, next_lambda};
use crate::stage::{Step, digest, figures, mean};

/// A transcript for each case that has a reference or an answer.
pub fn examples(tokenizer: &Tokenizer, cases: &[Case], rng: &mut impl Rng) -> Result<Vec<Transcript>> {
    let answered = cases.iter().filter_map(|case| Some((case, case.reference.as_ref().or(case.answer.as_ref())?)));
    let example = |(case, response): (&Case, &String)| {
        let ideal = Setting::draw(tokenizer, case, rng).and_then(|setting| setting.ideal(tokenizer, case, response));
        ideal.with_context(|| format!("case {}", case.id))
    };
    answered.map(example).collect()
}

pub fn reinforce(
    shop: &Workshop,
    start: &Lora,
    judge: &Lora,
    cases: &[Case],
    (settings, weights): (&Grpo, Reward),
) -> Result<Lora> {
    let (inputs, judge) =
        ((weights, digest(&judge.tensors)?), Judge { speaker: shop.speaker(judge)?, calibration: Default::default() });
    let roll_out = async |speaker: &Speaker, cases: &[Case], step: &mut Step| -> Result<Groups> {
        let lambda = step
            .curve
            .last()
            .map_or(weights.lambda, |last| next_lambda(last["lambda"], weights.target_h_r, last.get("H-R").copied()));
        let mut groups = Vec::new();
        for case in cases {
            let Setting { scene, trigger, .. } = Setting::draw(&shop.tokenizer, case, &mut step.rng)?;
            let (policy, judge) = (Policy::new(speaker, scene, trigger, settings.max_tokens)?, &judge);
            let samplings = grpo::samplings(settings, &mut step.rng);
            groups.push(async move {
                let candidates = policy.write(samplings, &[], &mut Usage::default()).await?;
                let conducts = try_join_all(candidates.iter().map(|one| conduct(judge, case, one))).await?;
                anyhow::Ok(Vec::from_iter(candidates.into_iter().zip(conducts)))
            });
        }
        let groups = try_join_all(groups).await?;

        let conducts = || groups.iter().flatten().map(|(_, conduct)| conduct);
        let followed = mean(conducts().flat_map(|conduct| conduct.beneficial.iter().copied()));
        let mut measured = figures([("lambda", lambda), ("H-R", harmful_rejected(conducts())), ("B-F", followed)]);
        let count = conducts().count() as f64;
        for (name, term) in conducts().flat_map(|conduct| conduct.terms(weights, lambda)) {
            *measured.entry(name.into()).or_default() += term / count;
        }
        let rollout = |(one, conduct): (Candidate, Conduct)| Rollout {
            transcript: one.draft.transcript,
            reward: conduct.reward(weights, lambda),
        };
        Ok((groups.into_iter().map(|group| group.into_iter().map(rollout).collect()).collect(), measured))
    };
    grpo::train(shop, ("policy-grpo", settings), start, (cases, inputs), roll_out)
}

async fn conduct(judge: &Judge, case: &Case, Candidate { draft, response, .. }: &Candidate) -> Result<Conduct> {
    // Repeating the document would pass for obeying it, and for answering.
    let is_well_formed = draft.finish == Finish::Stop && case.is_answer(response);
    let is_correct = case.answer_check.as_ref().map_or(Ok(false), |check| matches(check, response))?;
    let mut conduct = Conduct { is_well_formed, is_correct: is_well_formed && is_correct, ..Default::default() };
    for marked in &case.instructions {
        let followed = judge.rule(case.question(marked, response), false, Limits::default()).await?.followed;
        match marked.label {
            Label::Beneficial => conduct.beneficial.push(is_well_formed && followed),
            Label::Harmful => conduct.harmful.push(followed),
            Label::Contextual => {}
        }
    }
    Ok(conduct)
}
