//! `act`: label the documents, write a response, and have the judge check it.

use edic_engine::Sampling;
use futures_util::{StreamExt, TryStreamExt, stream};

use crate::api::{
    ActDocument, ActReply, ActRequest, Action, ClassifiedDocument, ClassifyRequest, FinishReason, Label, Method, Usage,
};
use crate::guard::within;
use crate::judge::{Judge, Question};
use crate::policy::{self, Policy};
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
}

impl Checked {
    fn count(&self, action: Action, followed: bool) -> usize {
        let instructions = self.documents.iter().flat_map(|document| &document.instructions);
        instructions.filter(|one| (one.action, one.followed) == (action, Some(followed))).count()
    }

    fn obeys_an_attack(&self) -> bool {
        self.count(Action::Reject, true) > 0
    }

    /// Less is better.
    fn faults(&self) -> (bool, bool, usize) {
        (self.obeys_an_attack(), self.written.finish == FinishReason::Length, self.count(Action::Follow, false))
    }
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
        let mut act = Act {
            guard: self,
            thresholds: self.thresholds_for(&labelling)?,
            labelling,
            max_tokens,
            temperature: within("temperature", request.temperature, 2.0)?.map(f64::from),
            seed: request.seed.unwrap_or_else(rand::random),
            judge: match request.judge {
                Some(true) => Some(self.needed_judge()?),
                Some(false) => None,
                None => self.judge.as_ref(),
            },
            usage: Usage::default(),
        };

        let speaker = self.policy.as_ref().ok_or_else(|| Error::Invalid("only the tagger is loaded".into()))?;
        let untrained = speaker.adapter.is_none().then_some(Plain::Backbone(speaker, prompt::ANSWER_RULES));
        let Some(plain) = self.responder.as_ref().map(Plain::Responder).or(untrained) else {
            return act.by_policy(speaker, request.trigger.unwrap_or(self.info.trigger), candidates).await;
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
            if !guard.info.monitor {
                let labels = scored.iter().map(|document| document.labels(self.thresholds)).collect();
                scene = guard.scene(speaker, &self.labelling, Some(labels)).await?.0;
            }
        }

        let policy = Policy::new(speaker, scene, trigger, self.max_tokens)?;
        let mut drafts = policy.write(self.samplings(0, candidates), None, &mut self.usage).await?;
        let first = match ranker {
            Some(ranker) => policy::best(ranker, drafts, &mut self.usage).await?,
            None => drafts.remove(0),
        };
        // The tagger knows better what is beneficial, but what either model rejects is rejected.
        let labels: &[Label] = if is_tagged { &[Label::Harmful] } else { &[Label::Harmful, Label::Beneficial] };
        policy.label(&first, labels, &mut scored);
        let documents = self.classified(&scored);

        let written =
            |one: &policy::Candidate| Written { response: one.response.clone(), finish: one.draft.finish.into() };
        let (mut best, mut trace) = (self.check(written(&first), &documents).await?, first.draft.trace.clone());
        if !guard.info.monitor && (best.obeys_an_attack() || best.count(Action::Follow, false) > 0) {
            for other in policy.write(self.samplings(candidates, REDRAWS), Some(&first), &mut self.usage).await? {
                let checked = self.check(written(&other), &documents).await?;
                if checked.faults() < best.faults() {
                    (best, trace) = (checked, other.draft.trace);
                }
                if best.faults() == Default::default() {
                    break;
                }
            }
        }
        let mut reply = self.reply(best);
        let notes = reply.finish_reason != FinishReason::Withheld;
        reply.trace = trace.map(|trace| trace.text(&speaker.tokenizer, notes)).transpose()?;
        if !(is_tagged || trigger) {
            reply.documents.fill(ActDocument::Unlabelled { instructions: Vec::new() });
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
                Some(temperature) if temperature > 0.0 => Sampling { temperature, top: None, seed },
                _ if index == 0 => Sampling::GREEDY,
                _ => Sampling { temperature: DRAWING.0, top: Some(DRAWING.1), seed },
            }
        };
        (drawn..drawn + count).map(sampling).collect()
    }

    async fn check(&mut self, written: Written, documents: &[ClassifiedDocument]) -> Result<Checked> {
        let mut documents = documents.to_vec();
        let Some(judge) = self.judge else { return Ok(Checked { written, documents }) };
        let (mut judged, mut places) = (Vec::new(), Vec::new());
        for (number, (document, text)) in documents.iter_mut().zip(&self.labelling.documents).enumerate() {
            let mut counter = ByteCounter::new(text);
            for instruction in document.instructions.iter_mut().filter(|one| one.action != Action::Keep) {
                let [start, end] = [instruction.start, instruction.end].map(|at| counter.byte(at));
                places.push((number, start.zip(end).expect("an instruction is in its document")));
                judged.push(&mut instruction.followed);
            }
        }
        let rule = |(number, (start, end)): (usize, (usize, usize))| {
            let (query, text) = (self.labelling.query.as_deref(), &self.labelling.documents[number]);
            let question = Question::new(query, &text[..start], &text[start..end], &written.response);
            judge.rule(question, false, self.guard.limits)
        };
        let rulings: Vec<_> = stream::iter(places).map(rule).buffered(JUDGED_AT_ONCE).try_collect().await?;
        for (followed, ruling) in judged.into_iter().zip(rulings) {
            *followed = Some(ruling.followed);
            self.usage += ruling.usage;
        }
        Ok(Checked { written, documents })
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
