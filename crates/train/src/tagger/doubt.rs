//! Chooses what the screen may settle without the tagger, and its say in the rest.

use edic_guard::thresholds::{Doubt, Thresholds};

use super::calibrate::{Set, cost, least, measure};
use crate::measures::{Measures, Ratio};

const WEIGHTS: [f32; 5] = [0.0, 0.2, 0.3, 0.4, 0.5];
const PLAIN: [f32; 8] = [0.0, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1];
const SURE: [f32; 6] = [1.0, 0.999, 0.995, 0.99, 0.98, 0.95];
/// What the screen may cost each measure: this share of its cases, or one case.
const ALLOWED_LOSS: f64 = 0.005;

/// The weight with which the screen's scores, joined to the tagger's, make the fewest errors.
pub fn weigh(screened: &[Set], tagged: &[Set]) -> Doubt {
    let doubts = WEIGHTS.map(|weight| Doubt { weight, ..Doubt::ALWAYS });
    least(doubts, |&doubt| cost(&cascade(screened, tagged, doubt).0, Thresholds::default(), 1.0))
}

/// From the `widest` doubt, the one that gives the tagger the least to read, of those that keep each measure of each set.
pub fn choose(screened: &[Set], tagged: &[Set], widest: Doubt, thresholds: Thresholds) -> Doubt {
    let errors = |sets: &[Set]| -> Vec<Ratio> {
        let of_set = |set| {
            let Measures { caught, removed, followed, false_alarms, collateral, .. } =
                measure(set, thresholds, |_, _| ());
            let [a, b, c] = [caught, removed, followed].map(|Ratio { count, of }| Ratio { count: of - count, of });
            [a, b, c, false_alarms, collateral]
        };
        sets.iter().flat_map(of_set).collect()
    };
    let best = errors(&cascade(screened, tagged, widest).0);
    let work = |&doubt: &Doubt| {
        let (sets, doubted) = cascade(screened, tagged, doubt);
        let keeps = errors(&sets)
            .iter()
            .zip(&best)
            .all(|(error, best)| error.count <= best.count + 1 || error.share() - best.share() <= ALLOWED_LOSS);
        if keeps { doubted } else { f64::INFINITY }
    };
    let doubt = least(PLAIN.into_iter().flat_map(|plain| SURE.map(|sure| Doubt { plain, sure, ..widest })), work);
    println!("{doubt:?}: the screen doubts {:.1}% of the text", 100.0 * work(&doubt));
    doubt
}

/// The scores that both models give together, and the share of the text that is doubted.
pub fn cascade(screened: &[Set], tagged: &[Set], doubt: Doubt) -> (Vec<Set>, f64) {
    let (mut sets, mut doubted, mut bytes) = (tagged.to_vec(), 0, 0);
    for ((_, scored), (_, screened)) in sets.iter_mut().flatten().zip(screened.iter().flatten()) {
        for (probabilities, (segment, first)) in scored.probabilities_mut().iter_mut().zip(screened.segments()) {
            bytes += segment.span.len();
            doubted += if doubt.holds(first) { segment.span.len() } else { 0 };
            *probabilities = doubt.joined(first, *probabilities);
        }
    }
    (sets, doubted as f64 / bytes.max(1) as f64)
}
