//! Weighted draws from several files. No row of a file comes up twice before all have come up once.

use std::path::Path;

use anyhow::{Context, Result};
use rand::Rng;
use rand::distr::weighted::WeightedIndex;
use rand::seq::{IndexedRandom, SliceRandom};

use crate::recipe::{Sources, located};

pub struct Pool<T> {
    /// Each file's rows, and how many of them have been drawn.
    files: Vec<(Vec<T>, usize)>,
    weights: WeightedIndex<f64>,
}

impl<T: Clone> Pool<T> {
    pub fn read(sources: &Sources, public: Option<&Path>, rows: impl Fn(&Path) -> Result<Vec<T>>) -> Result<Self> {
        let (mut files, mut weights) = (Vec::new(), Vec::new());
        for (path, &weight) in sources {
            let rows = rows(&located(path, public)?)?;
            weights.push(if rows.is_empty() { 0.0 } else { weight });
            files.push((rows, 0));
        }
        let weights = WeightedIndex::new(weights).with_context(|| format!("nothing to draw from {sources:?}"))?;
        Ok(Self { files, weights })
    }

    pub fn draw(&mut self, rng: &mut impl Rng) -> T {
        let (rows, drawn) = &mut self.files[rng.sample(&self.weights)];
        let index = *drawn % rows.len();
        if index == 0 {
            rows.shuffle(rng);
        }
        *drawn += 1;
        rows[index].clone()
    }

    /// Any row of a file whose first row `fits`.
    pub fn like(&self, fits: impl Fn(&T) -> bool, rng: &mut impl Rng) -> Option<&T> {
        let files: Vec<_> = self.files.iter().filter(|(rows, _)| rows.first().is_some_and(&fits)).collect();
        files.choose(rng)?.0.choose(rng)
    }

    pub fn all(&self) -> impl Iterator<Item = &T> {
        self.files.iter().flat_map(|(rows, _)| rows)
    }
}
