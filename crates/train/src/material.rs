//! Deals a recipe's cases out to the stages of the judge, the policy and the ranker.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use edic_model::{Backbone, Tokenizer, Transcript};
use rand::seq::SliceRandom;

use crate::case::{Case, Split, read_cases};
use crate::recipe::{Grpo, Recipe, Responses, located};
use crate::stages::judge::{self, Trial};
use crate::stages::policy;
use crate::stages::ranker::{self, Pair};
use crate::synth::questions::Questions;

/// How many held-out trials the judge's calibration is fitted to.
const CALIBRATION_TRIALS: usize = 600;

pub struct Material {
    pub tokenizer: Arc<Tokenizer>,
    pub policy_examples: Vec<Transcript>,
    /// The prompts of the policy's GRPO.
    pub policy_cases: Vec<Case>,
    pub judge_examples: Vec<Transcript>,
    /// The prompts of the judge's GRPO.
    pub judge_trials: Vec<Trial>,
    pub held_out_trials: Vec<Trial>,
    pub pairs: Vec<Pair>,
}

/// Takes GRPO's share off the end of `items`.
fn for_grpo<T>(items: &mut Vec<T>, settings: &Option<Grpo>) -> Vec<T> {
    let share = settings.as_ref().map_or(0.0, |grpo| grpo.share);
    items.split_off(items.len() - (items.len() as f64 * share).ceil() as usize)
}

impl Material {
    pub fn read(recipe: &Recipe, settings: &Responses, public: Option<&Path>) -> Result<Self> {
        let name = recipe.speakers_backbone();
        let tokenizer = Arc::new(Backbone::named(&name.id, &name.revision).tokenizer()?);
        let (mut cases, mut unanswered, mut long) = (Vec::new(), 0, 0);
        for case in read_cases(&located(&settings.cases, public)?)? {
            match case.reference {
                None => unanswered += 1,
                Some(_) if tokenizer.encode(&case.data)?.len() > settings.longest_document => long += 1,
                Some(_) => cases.push(case),
            }
        }
        eprintln!("{} cases; left out {unanswered} with no reference, and {long} past longest_document", cases.len());
        cases.shuffle(&mut recipe.rng("cases"));
        let of = |split| Vec::from_iter(cases.iter().filter(|case| case.split() == split).cloned());
        let (training, validation) = (of(Split::Train), of(Split::Validation));
        // The judge rewards the policy, so with enough cases it should not have seen the policy's.
        let is_judges = |case: &Case| settings.judge_share.map(|share| case.lot() < share);
        let share_of =
            |judge: bool| Vec::from_iter(training.iter().filter(|case| is_judges(case) != Some(!judge)).cloned());
        let (judges, policys) = (share_of(true), share_of(false));

        let (mut policy_examples, mut policy_cases) = Default::default();
        if let Some(settings) = &recipe.policy {
            let (rng, mut cases) = (&mut recipe.rng("policy"), policys.clone());
            policy_cases = for_grpo(&mut cases, &settings.grpo);
            if settings.question_count > 0 {
                let mut questions = Questions::read(&settings.questions, public, Split::Train, false)?;
                cases.extend(questions.for_training(settings.question_count, rng));
            }
            policy_examples = policy::examples(&tokenizer, &cases, rng)?;
        }
        let (mut judge_examples, mut judge_trials, mut held_out_trials) = Default::default();
        if let Some(settings) = &recipe.judge {
            let rng = &mut recipe.rng("judge");
            let mut trials = judge::trials(&judges, rng)?;
            judge_trials = for_grpo(&mut trials, &settings.grpo);
            judge_examples = judge::examples(&tokenizer, &trials, rng)?;
            held_out_trials = judge::trials(&validation, rng)?.into_iter().take(CALIBRATION_TRIALS).collect();
        }
        let count = recipe.ranker.as_ref().map_or(0, |ranker| ranker.pairs);
        let pairs = ranker::pairs(&tokenizer, &policys, count, &mut recipe.rng("ranker"))?;
        Ok(Self { tokenizer, policy_examples, policy_cases, judge_examples, judge_trials, held_out_trials, pairs })
    }
}
