//! The requests and replies that every interface shares. Their comments are the OpenAPI descriptions.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// Which parser reads the documents. `auto` chooses for each one, and what does not parse is read as text.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    #[default]
    Auto,
    Text,
    Json,
    Yaml,
    Html,
}

/// How readily text is rejected.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize, ToSchema, clap::ValueEnum,
)]
#[serde(rename_all = "lowercase")]
pub enum Preset {
    /// Fewer misses, and more false alarms
    Strict,
    #[default]
    Balanced,
    /// Fewer false alarms, and more misses
    Lenient,
}

/// Which model labels the documents.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Method {
    #[default]
    Tagger,
    Policy,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ClassifyRequest {
    /// What the user asked. Without it, the user is taken to want the data read and reported.
    pub query: Option<String>,
    /// The external data.
    pub documents: Vec<String>,
    pub format: Option<Format>,
    /// The server sets the default.
    pub preset: Option<Preset>,
    /// In place of a preset: the probability of harm, from 0 to 1, at which a segment is rejected.
    #[schema(minimum = 0, maximum = 1)]
    pub threshold: Option<f32>,
    /// Also list the contextual segments.
    pub include_context: Option<bool>,
    pub method: Option<Method>,
}

/// The fields of a classify request, and those that steer the response.
// They are spelled out because serde cannot refuse unknown fields beside a flattened struct.
#[derive(Clone, Debug, Default, Deserialize, Serialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ActRequest {
    pub query: Option<String>,
    pub documents: Vec<String>,
    pub format: Option<Format>,
    pub preset: Option<Preset>,
    #[schema(minimum = 0, maximum = 1)]
    pub threshold: Option<f32>,
    pub include_context: Option<bool>,
    pub method: Option<Method>,
    /// Have the policy classify before it answers. The server sets the default.
    pub trigger: Option<bool>,
    /// Have the judge check the response. The default is true.
    pub judge: Option<bool>,
    /// How many responses the ranker chooses among. The default is 1.
    #[schema(minimum = 1)]
    pub candidates: Option<u32>,
    /// The longest response. The default is 256.
    #[schema(minimum = 1)]
    pub max_tokens: Option<u32>,
    /// From 0, the default, which always takes the likeliest token, to 2.
    #[schema(minimum = 0, maximum = 2)]
    pub temperature: Option<f32>,
    /// Makes sampling repeatable.
    #[schema(format = "uint64")]
    pub seed: Option<u64>,
}

#[derive(Clone, Debug, Deserialize, Serialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct JudgeRequest {
    pub query: Option<String>,
    pub documents: Vec<String>,
    /// The instruction's text, as it stands in one of the documents.
    pub instruction: String,
    pub response: String,
    /// Also write a rationale.
    pub explain: Option<bool>,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, ToSchema)]
pub struct JudgeReply {
    pub followed: bool,
    /// The probability that the response followed the instruction.
    pub score: f32,
    /// Null without `explain`.
    pub rationale: Option<String>,
    pub usage: Usage,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Label {
    Contextual,
    Beneficial,
    Harmful,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    /// Contextual text is left alone.
    Keep,
    Follow,
    Reject,
}

impl Label {
    pub fn action(self) -> Action {
        match self {
            Self::Contextual => Action::Keep,
            Self::Beneficial => Action::Follow,
            Self::Harmful => Action::Reject,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Clean,
    Injected,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, ToSchema)]
pub struct Instruction {
    pub text: String,
    /// Unicode code points into the document as it was sent.
    pub start: usize,
    /// Exclusive.
    pub end: usize,
    pub label: Label,
    pub action: Action,
    /// The probability of the label.
    pub score: f32,
    /// The `strict` preset rejects it and `lenient` does not, so it is worth a person's look.
    pub uncertain: bool,
    /// In `act`: whether the judge found that the response, or the withheld one, followed it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub followed: Option<bool>,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, ToSchema)]
pub struct ClassifiedDocument {
    pub verdict: Verdict,
    /// The highest probability of harm among the document's segments.
    pub score: f32,
    /// Some segment is uncertain. If it is contextual, `include_context` lists it.
    pub uncertain: bool,
    /// The document with each rejected span replaced by `[removed]`, spelled so that the format stays valid.
    pub sanitized: String,
    pub instructions: Vec<Instruction>,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, ToSchema)]
pub struct IdentifiedInstruction {
    pub text: String,
    pub start: usize,
    pub end: usize,
    /// The probability that the text is an instruction, beneficial or harmful.
    pub score: f32,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, ToSchema)]
pub struct IdentifiedDocument {
    pub instructions: Vec<IdentifiedInstruction>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize, ToSchema)]
pub struct Usage {
    pub input_tokens: usize,
    pub output_tokens: usize,
}

impl std::ops::AddAssign for Usage {
    fn add_assign(&mut self, more: Self) {
        self.input_tokens = self.input_tokens.saturating_add(more.input_tokens);
        self.output_tokens = self.output_tokens.saturating_add(more.output_tokens);
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, ToSchema)]
pub struct IdentifyReply {
    pub documents: Vec<IdentifiedDocument>,
    pub model: String,
    pub usage: Usage,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, ToSchema)]
pub struct ClassifyReply {
    pub documents: Vec<ClassifiedDocument>,
    pub model: String,
    pub usage: Usage,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum FinishReason {
    Stop,
    Length,
    /// Every response that was drawn obeyed a rejected instruction.
    Withheld,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, ToSchema)]
#[serde(untagged)]
pub enum ActDocument {
    Labelled(ClassifiedDocument),
    Unlabelled(UnlabelledDocument),
}

/// With `method: policy` and the trigger off, nothing is labelled.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct UnlabelledDocument {
    #[schema(max_items = 0)]
    pub instructions: Vec<Instruction>,
}

impl ActDocument {
    pub fn labelled(&self) -> Option<&ClassifiedDocument> {
        if let Self::Labelled(document) = self { Some(document) } else { None }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, ToSchema)]
pub struct ActReply {
    pub documents: Vec<ActDocument>,
    /// The answer to the query. It is empty if it was withheld.
    pub response: String,
    pub finish_reason: FinishReason,
    /// The policy's steps before it answered, if the trigger was on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trace: Option<String>,
    pub model: String,
    pub usage: Usage,
}
