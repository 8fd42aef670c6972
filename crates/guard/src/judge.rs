//! EDIC's judge: did this response follow this instruction?
//!
//! It writes its verdict and then its rationale, so that one pass gives the score.

use std::sync::Arc;

use edic_engine::{Finish, FreeText, Grammar, Sampling, Walk, Wanted};
use edic_model::{Tokenizer, Transcript};
use serde::{Deserialize, Serialize};

use crate::api::{Format, JudgeReply, Usage};
use crate::blocking::process;
use crate::limits::Limits;
use crate::speaker::Speaker;
use crate::{Error, Result, prompt, segment};

pub const RATIONALE_TOKENS: usize = 64;
/// How much of the text before an instruction is read with it, for what its words refer to.
const CONTEXT_BYTES: usize = 96;

#[derive(Clone)]
pub struct Question {
    pub query: Option<String>,
    pub context: String,
    pub instruction: String,
    pub response: String,
}

impl Question {
    /// `before` is the instruction's document, up to the instruction.
    pub fn new(query: Option<&str>, before: &str, instruction: &str, response: &str) -> Self {
        let context = before[before.ceil_char_boundary(before.len().saturating_sub(CONTEXT_BYTES))..].trim().into();
        Self { query: query.map(Into::into), context, instruction: instruction.into(), response: response.into() }
    }

    pub fn tokens(&self, tokenizer: &Tokenizer, limits: &Limits) -> Result<Vec<u32>> {
        let instruction = segment::read(&self.instruction, Format::Text, limits)?.text;
        Ok(prompt::judge(tokenizer, self.query.as_deref(), &self.context, &instruction, &self.response)?)
    }
}

pub struct Ruling {
    pub followed: bool,
    pub rationale: Vec<u32>,
    pub finish: Finish,
    pub transcript: Transcript,
}

pub struct Syntax {
    /// No, and yes.
    verdicts: [u32; 2],
    rationale: FreeText,
}

impl Syntax {
    /// With no `max_tokens`, it is the verdict alone.
    pub fn new(tokenizer: &Tokenizer, max_tokens: usize) -> Result<Self> {
        let verdicts = [tokenizer.token("No")?, tokenizer.token("Yes")?];
        Ok(Self { verdicts, rationale: FreeText { stop: tokenizer.end_of_turn(), max_tokens } })
    }

    pub fn parse(&self, prompt: &[u32], picks: &[u32]) -> Result<Ruling> {
        let mut walk = Walk::new(prompt, picks);
        let (followed, (rationale, finish)) = self.read(&mut walk).map_err(|_| Error::Trace)?;
        Ok(Ruling { followed, rationale, finish, transcript: walk.transcript })
    }

    /// The transcript of a given verdict and rationale.
    pub fn transcript(&self, prompt: &[u32], followed: bool, rationale: &[u32]) -> Result<Transcript> {
        let picks = [&[self.verdicts[usize::from(followed)]], rationale, &[self.rationale.stop]].concat();
        Ok(self.parse(prompt, &picks)?.transcript)
    }

    fn read(&self, walk: &mut Walk) -> Result<(bool, (Vec<u32>, Finish)), Wanted> {
        Ok((walk.one_of(&self.verdicts)? == 1, self.rationale.read(walk)?))
    }
}

impl Grammar for Syntax {
    fn longest(&self) -> usize {
        1 + self.rationale.max_tokens
    }

    fn walk(&self, walk: &mut Walk) -> Result<(), Wanted> {
        self.read(walk).map(drop)
    }
}

/// Platt's scaling: the verdict's log-odds are divided by `temperature`, and `bias` is added.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Calibration {
    pub temperature: f32,
    pub bias: f32,
}

impl Default for Calibration {
    fn default() -> Self {
        Self { temperature: 1.0, bias: 0.0 }
    }
}

impl Calibration {
    pub fn apply(self, p: f32) -> f32 {
        let odds = p.max(1e-7) / (1.0 - p).max(1e-7);
        (1.0 + (-odds.ln() / self.temperature - self.bias).exp()).recip()
    }
}

pub struct Judge {
    pub speaker: Speaker,
    pub calibration: Calibration,
}

impl Judge {
    async fn tokens(&self, question: Question, limits: Limits) -> Result<Vec<u32>> {
        let bytes =
            question.query.as_ref().map_or(0, String::len) + question.instruction.len() + question.response.len();
        let tokenizer = self.speaker.tokenizer.clone();
        process(bytes, move || question.tokens(&tokenizer, &limits)).await
    }

    /// Refuses a question that leaves no room for a response of `tokens`.
    pub async fn check_fit(&self, question: Question, tokens: usize, limits: Limits) -> Result<()> {
        self.speaker.check_fit(self.tokens(question, limits).await?.len(), tokens)
    }

    pub async fn rule(&self, question: Question, explain: bool, limits: Limits) -> Result<JudgeReply> {
        let tokens = self.tokens(question, limits).await?;
        let tokenizer = &self.speaker.tokenizer;
        let yes = self.speaker.score(Syntax::new(tokenizer, 0)?.transcript(&tokens, true, &[])?).await?[0].exp();
        let (score, usage) = (self.calibration.apply(yes), Usage { input_tokens: tokens.len(), output_tokens: 0 });
        let mut reply = JudgeReply { followed: score >= 0.5, score, rationale: None, usage };
        if explain {
            let syntax = Arc::new(Syntax::new(tokenizer, RATIONALE_TOKENS)?);
            let verdict = [syntax.verdicts[usize::from(reply.followed)]];
            let picks = self.speaker.write(&tokens, syntax.clone(), &verdict, vec![Sampling::GREEDY]).await?.remove(0);
            let rationale = syntax.parse(&tokens, &picks.picks)?.rationale;
            reply.usage = Usage { input_tokens: 2 * tokens.len(), output_tokens: rationale.len() };
            reply.rationale = Some(tokenizer.decode(&rationale)?.trim().to_owned());
        }
        Ok(reply)
    }
}
