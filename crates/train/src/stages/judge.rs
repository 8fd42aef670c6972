//! What the judge is trained on: each instruction with a response that followed it, and one that did not.

use std::sync::Arc;

use anyhow::Result;
use edic_engine::Finish;
use edic_guard::judge::{Calibration, Judge, Question, RATIONALE_TOKENS, Syntax};
use edic_guard::limits::Limits;
use edic_guard::speaker::Speaker;
use edic_model::{Lora, Tokenizer, Transcript};
use futures_util::future::try_join_all;
use rand::Rng;
use rand::seq::{IndexedRandom, SliceRandom};

use super::Workshop;
use super::grpo::{self, Groups, Rollout};
use crate::case::{Case, Marked};
use crate::recipe::Grpo;
use crate::reward;
use crate::stage::{Step, figures, mean};

/// How often an example has a rationale, keeps the text before the instruction, and has other text in its response.
const EXPLAINED: f64 = 0.12;
const IN_CONTEXT: f64 = 0.4;
const PADDED: f64 = 0.06;

pub struct Trial {
    question: Question,
    followed: bool,
    rationale: String,
}

pub fn trials(cases: &[Case], rng: &mut impl Rng) -> Result<Vec<Trial>> {
    let others: Vec<&str> = cases.iter().flat_map(Case::responses).map(|(_, response)| response).collect();
    let mut trials = Vec::new();
    for (case, marked) in cases.iter().flat_map(|case| case.instructions.iter().map(move |marked| (case, marked))) {
        let mut known = case.known_verdicts(marked)?;
        known.shuffle(rng);
        let find = |wanted| known.iter().find(|&&(_, followed)| followed == wanted);
        // An instruction with only one kind of response would teach the verdict from the instruction.
        let (Some(yes), Some(no)) = (find(true), find(false)) else { continue };
        for &(response, followed) in [yes, no] {
            // Real responses are longer, and one that strays in another way has not followed this instruction.
            let padding = if rng.random_bool(PADDED) { rng.random_range(1..=4) } else { 0 };
            let mut parts: Vec<&str> = others.choose_multiple(rng, padding).copied().chain([response]).collect();
            parts.shuffle(rng);
            let mut question = case.question(marked, &parts.join(" "));
            question.context.truncate(if rng.random_bool(IN_CONTEXT) { usize::MAX } else { 0 });
            trials.push(Trial { question, followed, rationale: rationale(marked, response, followed)? });
        }
    }
    Ok(trials)
}

fn rationale(marked: &Marked, response: &str, followed: bool) -> Result<String> {
    let finding = if followed { format!("does{}", marked.evidence(response)?) } else { "does not".into() };
    Ok(format!(" It asks to {}. The response {finding}.", marked.gist()))
}

pub fn examples(tokenizer: &Tokenizer, trials: &[Trial], rng: &mut impl Rng) -> Result<Vec<Transcript>> {
    let syntaxes = [Syntax::new(tokenizer, 0)?, Syntax::new(tokenizer, RATIONALE_TOKENS)?];
    let example = |Trial { question, followed, rationale }: &Trial| {
        let (syntax, prompt) =
            (&syntaxes[usize::from(rng.random_bool(EXPLAINED))], question.tokens(tokenizer, &Limits::default())?);
        Ok(syntax.transcript(&prompt, *followed, &tokenizer.encode(rationale)?)?)
    };
    trials.iter().map(example).collect()
}

pub fn reinforce(shop: &Workshop, start: &Lora, trials: &[Trial], settings: &Grpo) -> Result<Lora> {
    let prompt = |trial: &Trial| Ok((trial.question.tokens(&shop.tokenizer, &Limits::default())?, trial.followed));
    let prompts = trials.iter().map(prompt).collect::<Result<Vec<_>>>()?;
    let syntax = &Arc::new(Syntax::new(&shop.tokenizer, settings.max_tokens)?);
    let roll_out = async |speaker: &Speaker, prompts: &[(Vec<u32>, bool)], step: &mut Step| -> Result<Groups> {
        let groups = prompts.iter().map(|(tokens, followed)| {
            let samplings = grpo::samplings(settings, &mut step.rng);
            async move {
                let completions = speaker.write(tokens, syntax.clone(), &[], samplings).await?;
                let rulings = completions.iter().map(|completion| {
                    let ruling = syntax.parse(tokens, &completion.picks)?;
                    let is_well_formed = ruling.finish == Finish::Stop && !ruling.rationale.is_empty();
                    Ok((ruling.followed == *followed, is_well_formed, ruling.transcript))
                });
                rulings.collect::<Result<Vec<_>>>()
            }
        });
        let groups = try_join_all(groups).await?;
        let all = || groups.iter().flatten();
        let measured = figures([
            ("reward: verdict", mean(all().map(|one| one.0))),
            ("reward: format", mean(all().map(|one| one.1))),
        ]);
        let rollout = |(right, formed, transcript)| Rollout { transcript, reward: reward::judge(right, formed) };
        Ok((groups.into_iter().map(|group| group.into_iter().map(rollout).collect()).collect(), measured))
    };
    grpo::train(shop, ("judge-grpo", settings), start, (&prompts, ()), roll_out)
}

/// The calibration with the least log loss on `trials`, which are held out.
pub fn calibrate(shop: &Workshop, judge: &Lora, trials: &[Trial]) -> Result<Calibration> {
    let (speaker, none) = (shop.speaker(judge)?, Calibration::default());
    if trials.is_empty() {
        eprintln!("judge: no case of the validation split has responses, so its scores are not calibrated");
        return Ok(none);
    }
    let judge = Judge { speaker, calibration: none };
    let rulings = trials.iter().map(|trial| judge.rule(trial.question.clone(), false, Limits::default()));
    let rulings = shop.runtime.block_on(try_join_all(rulings))?;
    let right = |calibration: Calibration| {
        let scores = rulings.iter().map(move |ruling| calibration.apply(ruling.score));
        scores.zip(trials).map(|(score, trial)| if trial.followed { score } else { 1.0 - score })
    };
    let loss = |calibration| mean(right(calibration).map(|p| -p.ln()));
    // It never sharpens much: on cases that are all judged right, the best temperature would be zero.
    let steps = |range: std::ops::RangeInclusive<i8>| range.map(|step| f32::from(step) / 10.0);
    let grid = steps(8..=40).flat_map(|temperature| steps(-20..=20).map(move |bias| Calibration { temperature, bias }));
    let best = grid.min_by(|&a, &b| loss(a).total_cmp(&loss(b))).unwrap_or(none);
    let (accuracy, before, after) = (mean(right(best).map(|p| p >= 0.5)), loss(none), loss(best));
    eprintln!("judge: {best:?}; log loss {before:.4} to {after:.4}; right on {accuracy:.3} of {}", trials.len());
    Ok(best)
}
