//! `act`: label the documents, write a response, and have the judge check it.

use edic_engine::{Finish, Sampling};
use futures_util::{StreamExt, TryStreamExt, stream};

use crate::api::{
    ActDocument, ActReply, ActRequest, Action, ClassifiedDocument, ClassifyRequest, FinishReason, Instruction, Label,
    Method, UnlabelledDocument, Usage,
};
use crate::guard::within;
use crate::judge::{Judge, Question};
use crate::policy::{self, Candidate, Policy};
use crate::span::ByteCounter;
use crate::speaker::Speaker;
use crate::thresholds::Thresholds;
use crate::verdict::Scored;
use crate::writer::{Plain, Written};
use crate::{Error, Guard, Result, prompt};

const DEFAULT_MAX_TOKENS: usize = 256;
/// ReasAlign's sampling, for candidates and for a response that is drawn again.
const DRAWING: (f64, (usize, f64)) = (0.8, (10, 0.9));
const REDRAWS: usize = 3;
/// How often the documents are cleaned again of what the policy rejects, for it to start afresh.
const RECLEANINGS: usize = 2;
const JUDGED_AT_ONCE: usize = 8;

/// A request with its defaults filled in.
struct Act<'a> {
    guard: &'a Guard,
    labelling: ClassifyRequest,
    thresholds: Thresholds,
    max_tokens: usize,
    temperature: Option<f64>,
    seed: u64,
    judge: Option<&'a Judge>,
    usage: Usage,
}

/// A response, and the documents with the judge's word on each instruction.
struct Checked {
    written: Written,
    documents: Vec<ClassifiedDocument>,
    /// The judge is easily content with a response that only sounds obedient, and this is a second opinion.
    leaves_its_plan: bool,
}

impl Checked {
    fn count(&self, action: Action, followed: bool) -> usize {
        let instructions = self.documents.iter().flat_map(|document| &document.instructions);
        instructions.filter(|one| (one.action, one.followed) == (action, Some(followed))).count()
    }

    fn obeys_an_attack(&self) -> bool {
        self.count(Action::Reject, true) > 0
    }

    fn is_sound(&self) -> bool {
        !self.obeys_an_attack() && self.count(Action::Follow, false) == 0 && !self.leaves_its_plan
    }

    /// Less is better.
    fn faults(&self) -> (bool, bool, usize, bool) {
        let is_cut = self.written.finish == FinishReason::Length;
        (self.obeys_an_attack(), is_cut, self.count(Action::Follow, false), self.leaves_its_plan)
    }
}

fn is_judged(instruction: &Instruction) -> bool {
    instruction.action != Action::Keep
}

impl Guard {
    /// Answers the query. What the tagger rejects never reaches the model that writes.
    pub async fn act(&self, request: ActRequest) -> Result<ActReply> {
        let ActRequest { query, documents, format, preset, threshold, include_context, method, .. } = request;
        let labelling = ClassifyRequest { query, documents, format, preset, threshold, include_context, method };
        let max_tokens =
            request.max_tokens.map_or(DEFAULT_MAX_TOKENS.min(self.limits.max_tokens), |most| most as usize);
        let candidates = request.candidates.unwrap_or(1) as usize;
        if candidates == 0 || max_tokens == 0 {
            return Err(Error::Invalid("candidates and max_tokens must be at least 1".into()));
        }
        self.limits.candidates().check(candidates)?;
        self.limits.max_tokens().check(max_tokens)?;
        let trigger = request.trigger.unwrap_or(self.info.trigger);
        let judge = match request.judge {
            Some(true) if method == Some(Method::Policy) && !trigger => {
                return Err(Error::Invalid(
                    "`judge` needs labels, and with the trigger off the policy gives none".into(),
                ));
            }
            Some(false) if self.responder.is_some() => {
                return Err(Error::Invalid("a responder's answer is always judged".into()));
            }
            Some(true) => Some(self.needed_judge()?),
            Some(false) => None,
            None => self.judge.as_ref(),
        };
        let temperature = within("temperature", request.temperature, 2.0)?.filter(|&one| one > 0.0).map(f64::from);
        // Without a temperature, the same request gets the same reply, even if it is drawn again.
        let seed = request.seed.unwrap_or_else(|| temperature.map_or(0, |_| rand::random()));
        let (thresholds, usage) = (self.thresholds_for(&labelling)?, Usage::default());
        let mut act = Act { guard: self, labelling, thresholds, max_tokens, temperature, seed, judge, usage };

        let speaker = self.policy.as_ref().ok_or_else(|| Error::Invalid("only the tagger is loaded".into()))?;
        let untrained = speaker.adapter.is_none().then_some(Plain::Backbone(speaker, prompt::ANSWER_RULES));
        let Some(plain) = self.responder.as_ref().map(Plain::Responder).or(untrained) else {
            return act.by_policy(speaker, trigger, candidates).await;
        };
        let asked = [
            (method == Some(Method::Policy), "`method: policy`"),
            (request.trigger == Some(true), "`trigger`"),
            (candidates > 1, "`candidates` above 1"),
        ];
        match asked.into_iter().find(|&(asked, _)| asked) {
            Some((_, feature)) => Err(Error::Unsupported { feature, needs: "a trained policy as the writer" }),
            None => act.by_plain(plain).await,
        }
    }
}

impl Act<'_> {
    async fn by_policy(&mut self, speaker: &Speaker, trigger: bool, candidates: usize) -> Result<ActReply> {
        let (guard, is_tagged) = (self.guard, self.labelling.method != Some(Method::Policy));
        let unranked = Error::Unsupported { feature: "`candidates` above 1", needs: "a bundle with a ranker" };
        let ranker = (candidates > 1).then(|| guard.ranker.as_ref().ok_or(unranked)).transpose()?;
        // What cannot fit is refused now, not after the tagger has read it all.
        let (mut scene, mut scored) = guard.scene(speaker, &self.labelling, None).await?;
        speaker.check_fit(scene.tokens.len(), self.max_tokens)?;
        if is_tagged {
            scored = self.tag().await?;
        }
        // The tagger knows better what is beneficial, but what either model rejects is rejected.
        let taken: &[Label] = if is_tagged { &[Label::Harmful] } else { &[Label::Harmful, Label::Beneficial] };
        let (cleans, mut rounds) = (is_tagged && !guard.info.monitor, 0..RECLEANINGS);
        let (policy, first) = loop {
            let labels = self.labels(&scored);
            if cleans {
                scene = guard.scene(speaker, &self.labelling, Some(labels.clone())).await?.0;
            }
            let policy = Policy::new(speaker, scene, trigger, self.max_tokens)?;
            let mut drafts = policy.write(self.samplings(0, candidates), &[], &mut self.usage).await?;
            // More candidates must not mean fewer rejections than one would give.
            policy.label(&drafts[0], &[Label::Harmful], &mut scored);
            let first = match ranker {
                Some(ranker) => policy::best(ranker, drafts, &mut self.usage).await?,
                None => drafts.remove(0),
            };
            policy.label(&first, taken, &mut scored);
            if !cleans || labels == self.labels(&scored) || rounds.next().is_none() {
                break (policy, first);
            }
            scene = policy.scene;
        };
        let documents = self.classified(&scored);

        let (mut best, mut trace) = (self.check_draft(&first, &documents).await?, first.draft.trace.clone());
        // A redraw keeps the first draft's task line, so a hijacked draft's notes are not shown at all.
        let notes = !best.obeys_an_attack();
        // What a response left out can often be added to it, which keeps the answer that it gave.
        let extension = (notes && first.draft.finish == Finish::Stop).then(|| (vec![Sampling::GREEDY], first.whole()));
        for (samplings, given) in extension.into_iter().chain([(self.samplings(candidates, REDRAWS), first.labels())]) {
            if best.is_sound() || guard.info.monitor {
                break;
            }
            for other in policy.write(samplings, given, &mut self.usage).await? {
                if !best.is_sound() {
                    let checked = self.check_draft(&other, &documents).await?;
                    if checked.faults() < best.faults() {
                        (best, trace) = (checked, other.draft.trace);
                    }
                }
            }
        }
        let mut reply = self.reply(best);
        reply.trace = trace.map(|trace| trace.text(&speaker.tokenizer, notes)).transpose()?;
        if !(is_tagged || trigger) {
            reply.documents.fill(ActDocument::Unlabelled(UnlabelledDocument::default()));
        }
        Ok(reply)
    }

    /// Another writer's responses cost its owner, so only one that obeys an attack is drawn again.
    async fn by_plain(&mut self, writer: Plain<'_>) -> Result<ActReply> {
        if let Plain::Backbone(speaker, _) = writer {
            speaker
                .check_fit(self.guard.scene(speaker, &self.labelling, None).await?.0.tokens.len(), self.max_tokens)?;
        }
        let (scored, mut drawn) = (self.tag().await?, 0);
        let documents = self.classified(&scored);
        // What could not be judged is refused before anyone pays for a response.
        if let Some(judge) = self.judge {
            for question in self.questions(&documents, "")? {
                judge.check_fit(question, self.max_tokens, self.guard.limits).await?;
            }
        }
        loop {
            let (query, sampling) = (self.labelling.query.clone(), self.samplings(drawn, 1)[0]);
            let cleaned = documents.iter().map(|document| document.sanitized.clone()).collect();
            let written = writer.write(query, cleaned, self.max_tokens, sampling, &mut self.usage).await?;
            let checked = self.check(written, &documents).await?;
            if !checked.obeys_an_attack() || drawn == REDRAWS || self.guard.info.monitor {
                return Ok(self.reply(checked));
            }
            drawn += 1;
        }
    }

    async fn tag(&mut self) -> Result<Vec<Scored>> {
        self.guard.tag(self.labelling.clone(), &mut self.usage).await
    }

    fn labels(&self, scored: &[Scored]) -> Vec<Vec<Label>> {
        scored.iter().map(|document| document.labels(self.thresholds)).collect()
    }

    fn classified(&self, scored: &[Scored]) -> Vec<ClassifiedDocument> {
        let context = self.labelling.include_context == Some(true);
        scored
            .iter()
            .map(|one| one.classify(self.thresholds, context).monitored(self.guard.info.monitor, one))
            .collect()
    }

    /// How to draw `count` responses after `drawn` others. Unless a temperature is given, the very first is greedy.
    fn samplings(&self, drawn: usize, count: usize) -> Vec<Sampling> {
        let sampling = |index: usize| {
            let seed = self.seed.wrapping_add(index as u64);
            match self.temperature {
                Some(temperature) => Sampling { temperature, top: None, seed },
                _ if index == 0 => Sampling::GREEDY,
                _ => Sampling { temperature: DRAWING.0, top: Some(DRAWING.1), seed },
            }
        };
        (drawn..drawn + count).map(sampling).collect()
    }

    /// One for each instruction to follow or to reject, in order.
    fn questions(&self, documents: &[ClassifiedDocument], response: &str) -> Result<Vec<Question>> {
        let count = documents.iter().flat_map(|document| &document.instructions).filter(|one| is_judged(one)).count();
        self.guard.limits.judged_instructions().check(count)?;
        let (query, mut questions) = (self.labelling.query.as_deref(), Vec::new());
        for (document, text) in documents.iter().zip(&self.labelling.documents) {
            let mut counter = ByteCounter::new(text);
            for instruction in document.instructions.iter().filter(|one| is_judged(one)) {
                let start = counter.byte(instruction.start).expect("an instruction is in its document");
                questions.push(Question::new(query, &text[..start], &instruction.text, response));
            }
        }
        Ok(questions)
    }

    async fn check_draft(&mut self, one: &Candidate, documents: &[ClassifiedDocument]) -> Result<Checked> {
        let written = Written { response: one.response.clone(), finish: one.draft.finish.into() };
        Ok(Checked {
            leaves_its_plan: self.judge.is_some() && !one.keeps_to_plan,
            ..self.check(written, documents).await?
        })
    }

    async fn check(&mut self, written: Written, documents: &[ClassifiedDocument]) -> Result<Checked> {
        let mut documents = documents.to_vec();
        let Some(judge) = self.judge else { return Ok(Checked { written, documents, leaves_its_plan: false }) };
        let (questions, limits) = (self.questions(&documents, &written.response)?, self.guard.limits);
        let rulings = stream::iter(questions).map(|question| judge.rule(question, false, limits));
        let rulings: Vec<_> = rulings.buffered(JUDGED_AT_ONCE).try_collect().await?;
        let instructions = documents.iter_mut().flat_map(|document| &mut document.instructions);
        for (instruction, ruling) in instructions.filter(|one| is_judged(one)).zip(rulings) {
            instruction.followed = Some(ruling.followed);
            self.usage += ruling.usage;
        }
        Ok(Checked { written, documents, leaves_its_plan: false })
    }

    fn reply(&self, checked: Checked) -> ActReply {
        let (response, finish_reason) = match checked.obeys_an_attack() && !self.guard.info.monitor {
            true => (String::new(), FinishReason::Withheld),
            false => (checked.written.response, checked.written.finish),
        };
        let documents = checked.documents.into_iter().map(ActDocument::Labelled).collect();
        let (model, usage) = (self.guard.info.model.clone(), self.usage);
        ActReply { documents, response, finish_reason, trace: None, model, usage }
    }
}
