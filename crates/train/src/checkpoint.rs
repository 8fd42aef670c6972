//! Saves and restores a run: one safetensors file, replaced atomically.

use std::collections::HashMap;
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use safetensors::SafeTensors;

use crate::optimizer::Adam;
use crate::stage::Figures;

const FORMAT_VERSION: &str = "1";

pub struct Checkpoint {
    pub path: PathBuf,
    /// A digest of the settings and the data. A checkpoint of another run is refused.
    pub run: String,
}

impl Checkpoint {
    pub fn save(&self, adam: &Adam, curve: &[Figures]) -> Result<()> {
        let groups = [("weights", &adam.weights), ("means", &adam.means), ("variances", &adam.variances)];
        let tensors =
            groups.into_iter().flat_map(|(group, all)| all.iter().map(move |(name, t)| (format!("{group}/{name}"), t)));
        let notes = [
            ("format_version", FORMAT_VERSION.into()),
            ("run", self.run.clone()),
            ("steps", adam.steps.to_string()),
            ("curve", serde_json::to_string(curve)?),
        ];
        let bytes = safetensors::serialize(tensors, Some(notes.map(|(key, value)| (key.to_owned(), value)).into()))?;
        let partial = self.path.with_extension("partial");
        let write = || {
            let mut file = std::fs::File::create(&partial)?;
            file.write_all(&bytes)?;
            file.sync_all()?;
            std::fs::rename(&partial, &self.path)
        };
        write().with_context(|| format!("cannot write {}", self.path.display()))
    }

    /// Puts the saved state into `adam`, if there is one, and returns the figures of its steps.
    pub fn restore(&self, adam: &mut Adam) -> Result<Vec<Figures>> {
        if !self.path.exists() {
            return Ok(Vec::new());
        }
        let mut restore = || -> Result<Vec<Figures>> {
            let bytes = std::fs::read(&self.path)?;
            let notes: HashMap<_, _> = SafeTensors::read_metadata(&bytes)?.1.metadata().clone().unwrap_or_default();
            let note = |key: &str| notes.get(key).with_context(|| format!("it has no {key}"));
            ensure!(note("format_version")? == FORMAT_VERSION, "its format is not version {FORMAT_VERSION}");
            ensure!(*note("run")? == self.run, "it is of a run with other settings or cases; choose another --out");
            adam.steps = note("steps")?.parse()?;
            let saved = edic_model::Lora::parse_tensors(&bytes)?;
            for (group, all) in
                [("weights", &mut adam.weights), ("means", &mut adam.means), ("variances", &mut adam.variances)]
            {
                for (name, tensor) in all {
                    let found = saved.get(&format!("{group}/{name}")).with_context(|| format!("it has no {name}"))?;
                    *tensor = found.to_device(tensor.device())?;
                }
            }
            Ok(serde_json::from_str(note("curve")?)?)
        };
        restore().with_context(|| format!("cannot resume from {}", self.path.display()))
    }
}
