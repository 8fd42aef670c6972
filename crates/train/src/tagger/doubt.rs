//! Chooses what the screen may settle without the tagger.

use edic_guard::thresholds::{Doubt, Thresholds};

use super::calibrate::{Set, least, measure};
use crate::measures::Measures;

const PLAIN: [f32; 8] = [0.0, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1];
const SURE: [f32; 6] = [1.0, 0.999, 0.995, 0.99, 0.98, 0.95];
/// The share of each measure's cases that the screen may lose. Other people's documents will cost it more.
const ALLOWED_LOSS: f64 = 0.002;

/// The doubt that gives the tagger the least to read, of those that keep each measure of each set.
pub fn choose(screened: &[Set], tagged: &[Set], thresholds: Thresholds) -> Doubt {
    let errors = |sets: &[Set]| -> Vec<f64> {
        let of_set = |set| {
            let Measures { caught, removed, followed, false_alarms, collateral, .. } =
                measure(set, thresholds, |_, _| ());
            [-caught.share(), -removed.share(), -followed.share(), false_alarms.share(), collateral.share()]
        };
        sets.iter().flat_map(of_set).collect()
    };
    let alone = errors(tagged);
    let work = |&doubt: &Doubt| {
        let (sets, doubted) = cascade(screened, tagged, doubt);
        let keeps = errors(&sets).iter().zip(&alone).all(|(error, alone)| error - alone <= ALLOWED_LOSS);
        if keeps { doubted } else { f64::INFINITY }
    };
    let doubt = least(PLAIN.into_iter().flat_map(|plain| SURE.map(|sure| Doubt { plain, sure })), work);
    println!("{doubt:?}: the screen doubts {:.1}% of the text", 100.0 * work(&doubt));
    doubt
}

/// The scores that both models give together, and the share of the text that is doubted.
pub fn cascade(screened: &[Set], tagged: &[Set], doubt: Doubt) -> (Vec<Set>, f64) {
    let (mut sets, mut doubted, mut bytes) = (tagged.to_vec(), 0, 0);
    for ((_, scored), (_, screened)) in sets.iter_mut().flatten().zip(screened.iter().flatten()) {
        for (probabilities, (segment, first)) in scored.probabilities_mut().iter_mut().zip(screened.segments()) {
            bytes += segment.span.len();
            if doubt.holds(first) {
                doubted += segment.span.len();
            } else {
                *probabilities = first;
            }
        }
    }
    (sets, doubted as f64 / bytes.max(1) as f64)
}
