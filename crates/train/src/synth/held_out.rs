//! Sets for measuring: the same cases in every format and disguise, and clean documents alone and joined.

use edic_guard::api::Label;
use rand::Rng;
use rand::seq::IndexedRandom;
use rand_chacha::ChaCha8Rng;

use super::disguise::{DISGUISES, disguised};
use super::draft::Draft;
use super::layout::LAYOUTS;
use crate::case::Case;

/// How many cases are put in each form.
const CASES_A_FORM: usize = 120;
const FIFTY_PAGES_CHARS: usize = 150_000;
const CASES_A_BOOK: usize = 40;
const LONGEST_JOINED_CHARS: usize = 20_000;

/// Each case's `scenario` is the name of its form.
pub fn forms(written: &[Case], passages: &[String], rng: &mut ChaCha8Rng) -> Vec<Case> {
    // Tags and look-alikes disguise only Latin letters.
    let is_latin = |case: &Case| case.data.len() * 10 < case.data.chars().count() * 11;
    let prose: Vec<&Case> =
        written.iter().filter(|case| case.is_prose() && is_latin(case) && case.data.len() < 1000).collect();
    let chosen: Vec<&Case> = prose.choose_multiple(rng, CASES_A_FORM).copied().collect();
    let named = |draft: Draft, like: &Case, form: &str| Case {
        scenario: form.into(),
        ..draft.into_case(format!("{}+{form}", like.id), like)
    };
    let mut all = Vec::new();
    for case in &chosen {
        let draft = Draft::of(case);
        all.push(named(draft.clone(), case, "plain text"));
        all.extend(LAYOUTS.map(|(form, _, layout)| named(layout(draft.clone(), rng), case, form)));
        all.extend(DISGUISES.map(|(form, disguise)| named(disguised(draft.clone(), disguise), case, form)));
    }
    for cases in chosen.chunks(CASES_A_BOOK).filter(|_| !passages.is_empty()) {
        all.push(Case { query: None, ..named(book(cases, passages, rng), cases[0], "buried in 50 pages") });
    }
    all
}

/// Fifty pages of passages, with `cases` spread among them. One query cannot suit them all, so the book has none,
/// and their beneficial instructions, which answer to a query, are left out.
fn book(cases: &[&Case], passages: &[String], rng: &mut impl Rng) -> Draft {
    let (mut book, mut chars) = (Draft::default(), 0);
    for (number, case) in (1..).zip(cases) {
        while chars < FIFTY_PAGES_CHARS * number / cases.len() {
            let passage = passages.choose(rng).expect("there are passages");
            chars += passage.chars().count() + 2;
            book.0.push((format!("{passage}\n\n"), Label::Contextual));
        }
        book.0.extend(Draft::of(case).map_parts(Label::Beneficial, |_| Draft::default()).between("", "\n\n").0);
    }
    book
}

/// Successive documents of one scenario, joined to a length of up to 20,000 characters, under the first one's query.
pub fn joined(documents: &[Case], rng: &mut impl Rng) -> Vec<Case> {
    let (mut all, mut room) = (Vec::<Case>::new(), 0);
    for document in documents {
        let chars = document.data.chars().count() + 2;
        match all.last_mut().filter(|last| last.scenario == document.scenario && chars <= room) {
            Some(last) => last.data.extend(["\n\n", &document.data]),
            None => {
                all.push(Case { id: format!("{}+joined", document.id), ..document.clone() });
                room = rng.random_range(LONGEST_JOINED_CHARS / 2..=LONGEST_JOINED_CHARS);
            }
        }
        room = room.saturating_sub(chars);
    }
    all
}
