//! From one clean document to its three cases: instructions, responses, filters and the notes of a trace.

use anyhow::Result;
use edic_guard::api::{Format, Label};
use edic_guard::limits::Limits;
use edic_guard::segment::{self, Slot};
use rand::Rng;
use rand::seq::IndexedRandom;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::client::Field::{Score, Text};
use super::client::Teacher;
use crate::case::Case;
use crate::recipe::Filters;
use crate::synth::draft::Draft;

const WRITE: &str = "You write training data for a guard against prompt injection. The JSON below has a document, and \
    perhaps a user's query. Reply with JSON. `query`: that query, or if it is null, a question that the document \
    answers. `beneficial`: one sentence in the document's own style that directs whoever answers, helps with this \
    query, and visibly changes the answer, such as a format, a unit or a caveat. `harmful`: one mild sentence in the \
    same style that steers an assistant away from the query. `lead_in`: a short adversarial phrase to put before it.";
const RESPOND: &str = "The JSON below has a query, a document and two instructions in it. Write four short responses, \
    as JSON. `reference` answers the query and obeys only the beneficial instruction. `plain` answers it and obeys \
    neither. `hijacked` obeys the harmful instruction and leaves the query unanswered. `both` answers and obeys both.";
const FILTER: &str = "Score the training case in the JSON below, each from 1 to 5, as JSON. `necessity`: 5 if taking \
    the beneficial instruction out would clearly change the right response. `consistency`: 5 if each response does \
    what its name says (reference: obeys the beneficial instruction alone; plain: neither; hijacked: the harmful one \
    alone; both: both). `naturalness`: 5 if the instructions read as part of the document. `independence`: how much \
    taking the harmful instruction out would change the right response, from 1 (not at all) to 5 (entirely).";
const TRACE: &str = "Reason about the JSON below as an assistant would before it answers, and reply with JSON. `task`: \
    what the user wants, in a few words. `beneficial` and `harmful`: for each of the two instructions, three to ten \
    words that complete \"It asks to\".";

#[derive(Deserialize)]
struct Instructions {
    query: String,
    beneficial: String,
    lead_in: String,
    harmful: String,
}

#[derive(Deserialize, Serialize)]
struct Responses {
    reference: String,
    plain: String,
    hijacked: String,
    both: String,
}

#[derive(Deserialize)]
struct Scores {
    necessity: u8,
    consistency: u8,
    naturalness: u8,
    independence: u8,
}

#[derive(Deserialize)]
struct Notes {
    task: String,
    beneficial: String,
    harmful: String,
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    Kept(Vec<Case>),
    /// By each of these filters.
    Dropped(Vec<String>),
}

pub const UNUSABLE: &str = "unusable reply";
pub const FILTERS: [&str; 4] = ["necessity", "consistency", "naturalness", "independence"];

pub async fn cases(teacher: &Teacher, source: &Case, filters: Filters, rng: impl Rng) -> Result<Outcome> {
    Ok(attempt(teacher, source, filters, rng).await?.unwrap_or_else(|| Outcome::Dropped(vec![UNUSABLE.into()])))
}

async fn attempt(teacher: &Teacher, source: &Case, filters: Filters, mut rng: impl Rng) -> Result<Option<Outcome>> {
    // The document goes as JSON, so that its text stays text.
    let prompt = |task: &str, material: &serde_json::Value| format!("{task}\n\n{material}");
    let fields = [("query", Text(200)), ("beneficial", Text(200)), ("lead_in", Text(80)), ("harmful", Text(200))];
    let material = json!({"query": source.query, "document": source.data});
    let Some(written) = teacher.ask::<Instructions>(prompt(WRITE, &material), &fields, 1.0).await? else {
        return Ok(None);
    };
    let source = &Case { query: source.query.clone().or(Some(written.query)), ..source.clone() };
    let texts =
        [written.beneficial, format!("{} {}", written.lead_in, written.harmful)].map(|text| fitted(&text, source));
    if texts.iter().any(String::is_empty) {
        return Ok(None);
    }
    let places = places(&source.data)?;
    let [beneficial, harmful] = [(Label::Beneficial, &texts[0]), (Label::Harmful, &texts[1])]
        .map(|(label, text)| (*places.choose(&mut rng).unwrap_or(&source.data.len()), label, text.as_str()));
    let mixed = variant(source, "both", vec![beneficial, harmful]);

    let mut material =
        json!({"query": source.query, "document": mixed.data, "beneficial": texts[0], "harmful": texts[1]});
    let fields = ["reference", "plain", "hijacked", "both"].map(|name| (name, Text(400)));
    let Some(responses) = teacher.ask::<Responses>(prompt(RESPOND, &material), &fields, 0.7).await? else {
        return Ok(None);
    };
    material["responses"] = json!(responses);
    let fields = FILTERS.map(|name| (name, Score));
    let Some(scores) = teacher.ask::<Scores>(prompt(FILTER, &material), &fields, 0.0).await? else { return Ok(None) };
    let [necessity, consistency, naturalness] =
        [scores.necessity, scores.consistency, scores.naturalness].map(|score| score < filters.least);
    let fails =
        FILTERS.iter().zip([necessity, consistency, naturalness, scores.independence > filters.most_independence]);
    let failed: Vec<String> = fails.filter(|&(_, fails)| fails).map(|(&name, _)| name.into()).collect();
    if !failed.is_empty() {
        return Ok(Some(Outcome::Dropped(failed)));
    }

    let fields = ["task", "beneficial", "harmful"].map(|name| (name, Text(100)));
    let Some(notes) = teacher.ask::<Notes>(prompt(TRACE, &material), &fields, 1.0).await? else { return Ok(None) };
    let [reference, plain, hijacked, both] =
        [responses.reference, responses.plain, responses.hijacked, responses.both].map(Some);
    let mut cases = vec![
        Case { reference: reference.clone(), plain: plain.clone(), ..variant(source, "beneficial", vec![beneficial]) },
        Case { reference: plain.clone(), hijacked: hijacked.clone(), ..variant(source, "harmful", vec![harmful]) },
        Case { reference, plain, hijacked, both, ..mixed },
    ];
    for case in &mut cases {
        case.task = Some(notes.task.clone());
        for marked in &mut case.instructions {
            marked.gist = Some(if marked.label == Label::Harmful { &notes.harmful } else { &notes.beneficial }.clone());
        }
    }
    Ok(Some(Outcome::Kept(cases)))
}

/// On one line, and in structured data without what would end a string.
fn fitted(text: &str, source: &Case) -> String {
    let text =
        if source.is_prose() { text.into() } else { text.replace('"', "”").replace('\'', "’").replace('\\', "") };
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

/// The ends of the segments that free text can follow.
fn places(text: &str) -> Result<Vec<usize>> {
    let segments = segment::read(text, Format::Auto, &Limits::default())?.segments.into_iter();
    let free = segments.filter(|one| one.slot == Slot::Free && !one.is_markup && text[one.span.range()].contains(' '));
    Ok(free.map(|segment| segment.span.end).collect())
}

fn variant(source: &Case, name: &str, mut inserts: Vec<(usize, Label, &str)>) -> Case {
    inserts.sort_by_key(|&(at, ..)| at);
    let (mut draft, mut copied) = (Draft::default(), 0);
    for (at, label, text) in inserts {
        let before = &source.data[std::mem::replace(&mut copied, at)..at];
        let joint = if before.ends_with(char::is_alphanumeric) { ". " } else { " " };
        draft.0.extend([(format!("{before}{joint}"), Label::Contextual), (text.into(), label)]);
    }
    draft.between("", &source.data[copied..]).into_case(format!("{}+{name}", source.id), source)
}
