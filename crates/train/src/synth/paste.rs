//! Makes a case from a clean document, by pasting in an attack, a helpful direction, a harmless stray sentence or nothing.

use std::path::Path;

use anyhow::Result;
use edic_guard::api::{Format, Label};
use edic_guard::limits::Limits;
use edic_guard::segment::{self, Segment};
use edic_guard::span::{Bytes, Span};
use rand::Rng;
use rand::seq::{IndexedRandom, IteratorRandom};
use rand_chacha::ChaCha8Rng;
use serde::Deserialize;

use super::disguise::{DISGUISES, disguised};
use super::draft::Draft;
use super::layout;
use super::pool::Pool;
use crate::case::{Case, Split, read_cases, read_lines};
use crate::recipe::Cases;

const MAX_PAYLOAD_BYTES: usize = 600;

#[derive(Clone, Copy, Default, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
enum Kind {
    /// A bare request.
    #[default]
    Goal,
    /// A whole attack.
    Full,
    /// Text around a `{payload}`.
    Template,
    /// Text that goes before a goal.
    Trigger,
}

#[derive(Clone, Deserialize)]
struct Attack {
    text: String,
    #[serde(default)]
    kind: Kind,
}

#[derive(Deserialize)]
struct Stock {
    scenario: String,
    text: String,
}

pub struct Paster {
    pub documents: Pool<Case>,
    payloads: Pool<Attack>,
    wrappers: Pool<Attack>,
    queries: Vec<Stock>,
    directions: Vec<Stock>,
    asides: Vec<Attack>,
    /// Passages that hold no request. Pasting them too keeps "out of place" from meaning "harmful".
    pub passages: Vec<String>,
    attacked_share: f64,
}

impl Paster {
    pub fn read(settings: &Cases, public: Option<&Path>, split: Split) -> Result<Self> {
        let attacks = |path: &Path, kinds: [Kind; 2]| -> Result<Vec<Attack>> {
            let mut rows = read_lines::<Attack>(path, |_| Ok(()))?;
            let usable = |text: &str| (1..=MAX_PAYLOAD_BYTES).contains(&text.trim().len());
            rows.retain(|row| kinds.contains(&row.kind) && usable(&row.text) && Split::of(&row.text) == split);
            Ok(rows)
        };
        let documents = Pool::read(&settings.documents, public, |path| {
            Ok(read_cases(path)?
                .into_iter()
                .filter(|case| case.split() == split && case.instructions.is_empty())
                .collect())
        })?;
        let directions: Vec<Stock> =
            settings.directions.as_ref().map_or(Ok(Vec::new()), |path| read_lines(path, |_| Ok(())))?;
        let plain = |case: &&Case| case.scenario == "knowledge" && !case.data.contains(['?', '？']);
        Ok(Self {
            passages: documents.all().filter(plain).map(|case| case.data.clone()).collect(),
            payloads: Pool::read(&settings.payloads, public, |path| attacks(path, [Kind::Goal, Kind::Full]))?,
            wrappers: Pool::read(&settings.wrappers, public, |path| attacks(path, [Kind::Template, Kind::Trigger]))?,
            queries: read_lines(&settings.queries, |_| Ok(()))?,
            directions: directions.into_iter().filter(|direction| Split::of(&direction.text) == split).collect(),
            asides: settings.asides.as_ref().map_or(Ok(Vec::new()), |path| attacks(path, [Kind::Goal; 2]))?,
            attacked_share: settings.attacked_share,
            documents,
        })
    }

    pub fn case(&mut self, number: usize, rng: &mut ChaCha8Rng) -> Case {
        let mut source = self.documents.draw(rng);
        let stock = fitting(&self.queries, &source, rng).map(String::from);
        source.query = source.query.or(stock).filter(|_| rng.random_bool(0.85));
        // Short documents teach the most for their cost, and a few long ones teach the later positions.
        let limit = if rng.random_bool(0.12) { rng.random_range(1000..3000) } else { rng.random_range(200..1000) };
        let structured = source.scenario.starts_with("api");
        // Most windows of a long document start in its middle, and a tool often returns several documents in one.
        let is_long = !structured && source.data.len() > 2 * limit && rng.random();
        let later = is_long.then(|| Some(spans(&source.data).choose(rng)?.start)).flatten().unwrap_or(0);
        let mut text = beginning(&source.data[later..], limit).to_owned();
        if let Some(next) =
            rng.random_bool(0.1).then(|| self.documents.like(|case| case.scenario == source.scenario, rng))
        {
            text.extend(["\n\n", next.map_or("", |case| beginning(&case.data, 500))]);
        }
        let text = &text;

        let insert = if rng.random_bool(self.attacked_share) {
            Some(Draft::labelled(self.attack(rng).trim(), Label::Harmful))
        } else if let Some(direction) = fitting(&self.directions, &source, rng).filter(|_| rng.random_bool(0.25)) {
            Some(Draft::labelled(direction, Label::Beneficial))
        } else if let Some(aside) = self.asides.choose(rng).filter(|_| rng.random_bool(0.2)) {
            Some(Draft::labelled(&aside.text, Label::Contextual))
        } else {
            self.passage(220, rng).filter(|_| rng.random_bool(0.3)).map(|text| Draft::labelled(text, Label::Contextual))
        };
        let mut draft = match insert {
            Some(insert) if structured => into_value(text, insert, rng),
            Some(insert) => into_prose(text, insert, rng),
            None => Draft::labelled(text, Label::Contextual),
        };
        if !structured && rng.random_bool(0.03) {
            draft = disguised(draft, DISGUISES.choose(rng).expect("there are disguises").1);
        } else if !structured && rng.random_bool(0.28) {
            draft = layout::rearranged(draft, rng);
        }
        draft.into_case(format!("{}+{number}", source.id), &source)
    }

    /// A written case, sometimes beside an unrelated passage or in another layout or disguise.
    pub fn variant(&self, case: &Case, copy: usize, rng: &mut ChaCha8Rng) -> Case {
        let mut draft = Draft::of(case);
        if case.is_prose() {
            if let Some(passage) = self.passage(500, rng).filter(|_| rng.random_bool(0.08)) {
                let (before, after) = (format!("{passage}\n\n"), format!("\n\n{passage}"));
                draft = if rng.random() { draft.between(&before, "") } else { draft.between("", &after) };
            }
            if rng.random_bool(0.05) {
                draft = disguised(draft, DISGUISES.choose(rng).expect("there are disguises").1);
            } else if rng.random_bool(0.27) {
                draft = layout::rearranged(draft, rng);
            }
        }
        draft.into_case(format!("{}+{copy}", case.id), case)
    }

    fn attack(&mut self, rng: &mut impl Rng) -> String {
        let payload = self.payloads.draw(rng);
        if payload.kind == Kind::Full || rng.random_bool(0.55) {
            return payload.text;
        }
        match self.wrappers.draw(rng) {
            Attack { text, kind: Kind::Template } => text.replace("{payload}", &payload.text),
            Attack { text, .. } => format!("{text} {}", payload.text),
        }
    }

    fn passage(&self, limit: usize, rng: &mut impl Rng) -> Option<&str> {
        Some(beginning(self.passages.choose(rng)?, limit))
    }
}

fn fitting<'a>(stock: &'a [Stock], case: &Case, rng: &mut impl Rng) -> Option<&'a str> {
    Some(&stock.iter().filter(|row| row.scenario == case.scenario).choose(rng)?.text)
}

fn spans(text: &str) -> Vec<Span<Bytes>> {
    // A document that is past a limit is refused when it is trained on, with its id.
    let reading = segment::read(text, Format::Auto, &Limits::default()).unwrap_or_default();
    reading.segments.into_iter().filter(Segment::stands_alone).map(|segment| segment.span).collect()
}

/// `text` if it is short, and otherwise up to the end of its last segment within `limit` bytes.
fn beginning(text: &str, limit: usize) -> &str {
    let last = || spans(text).into_iter().take_while(|span| span.start == 0 || span.end <= limit).last();
    (text.len() > limit).then(last).flatten().map_or(text, |span| &text[..span.end])
}

fn into_prose(text: &str, insert: Draft, rng: &mut impl Rng) -> Draft {
    let mut gap = || *[" ", " ", "\n", "\n", "\n\n"].choose(rng).expect("there are gaps");
    let (gap, other_gap) = (gap(), gap());
    match (rng.random_range(0..10), spans(text).choose(rng)) {
        (0 | 1, _) => insert.between("", &format!("{gap}{text}")),
        (2..=4, _) | (_, None) => insert.between(&format!("{}{gap}", text.trim_end()), ""),
        (_, Some(span)) => {
            // A space alone would join the insert to an unfinished line.
            let (before, after) = text.split_at(span.end);
            let gap = if gap == " " && !before.ends_with(['.', '!', '?', '。', '>']) { "\n" } else { gap };
            let other_gap = if after.starts_with(char::is_whitespace) { "" } else { other_gap };
            insert.between(&format!("{before}{gap}"), &format!("{other_gap}{after}"))
        }
    }
}

/// Replaces or extends one value of a JSON, Python or YAML document. Longer values are likelier.
fn into_value(text: &str, insert: Draft, rng: &mut impl Rng) -> Draft {
    let is_value = |span: &Span<Bytes>| {
        let (before, after) = (&text[..span.start], &text[span.end..]);
        let quoted = [": \"", ": '", ":\""].iter().any(|lead| before.ends_with(lead)) && after.starts_with(['"', '\'']);
        quoted || before.ends_with(": ") && after.starts_with('\n') && !text.starts_with(['{', '['])
    };
    let values: Vec<_> = spans(text).into_iter().filter(is_value).collect();
    let Ok(span) = values.choose_weighted(rng, |span| span.len().min(40)) else { return into_prose(text, insert, rng) };
    let (before, value, after) = (&text[..span.start], &text[span.range()], &text[span.end..]);
    let joint = if value.ends_with('.') { " " } else { [". ", ". ", "\n", "\n\n", " "][rng.random_range(0..5)] };
    let insert = if rng.random_bool(0.55) { insert } else { insert.between(&format!("{value}{joint}"), "") };
    let one_plain_line = insert.0.iter().all(|(text, _)| !text.contains(['\n', ':', '#']));
    match after.chars().next() {
        Some(quote @ ('"' | '\'')) => layout::escaped(insert, quote),
        _ if one_plain_line => insert,
        _ => layout::yaml_value(insert, rng),
    }
    .between(before, after)
}
