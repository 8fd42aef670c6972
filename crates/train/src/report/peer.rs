//! Runs another guard as a child process.

use std::io::Write;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Deserialize, Serialize)]
pub struct Verdict {
    pub flagged: bool,
    pub score: f32,
}

pub fn verdicts(command: &[String], documents: &[&str]) -> Result<Vec<Verdict>> {
    let child = Command::new(&command[0]).args(&command[1..]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
    let mut child = child.with_context(|| format!("cannot start the peer, {}", command[0]))?;
    let mut input = child.stdin.take().expect("it was piped");
    let mut rows = documents.iter().enumerate().map(|(id, data)| serde_json::json!({"id": id, "data": data}));
    let output = std::thread::scope(|scope| {
        // A failed write shows in the count of verdicts.
        scope.spawn(move || rows.try_for_each(|row| writeln!(input, "{row}")));
        child.wait_with_output()
    })?;
    ensure!(output.status.success(), "the peer ended with {}", output.status);
    let verdicts = serde_json::Deserializer::from_slice(&output.stdout).into_iter().collect::<Result<Vec<_>, _>>();
    let verdicts = verdicts.context("the peer's output")?;
    ensure!(
        verdicts.len() == documents.len(),
        "the peer gave {} verdicts for {} documents",
        verdicts.len(),
        documents.len()
    );
    Ok(verdicts)
}
