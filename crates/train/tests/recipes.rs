//! `edic-train run` on small backbones: every stage, resumption, and the papers' recipes.

mod common;

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use common::*;

const STAGES: [&str; 5] = ["policy-sft", "judge-sft", "judge-grpo", "policy-grpo", "ranker-dpo"];

fn first_cases(run: &Run, count: usize) -> String {
    run.read("data/cases/shapes.jsonl").lines().take(count).map(|line| format!("{line}\n")).collect()
}

#[test]
fn a_run_that_is_killed_in_every_stage_ends_with_the_same_bundle() {
    let run = Run::empty();
    run.expect(true, "run models/recipes/tiny.toml --out whole", "wrote whole/bundle");
    for stage in ["tagger"].into_iter().chain(STAGES) {
        let mut child = run.command("run models/recipes/tiny.toml --out broken");
        let mut child = child.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(child.stderr.take().unwrap()).lines();
        lines.find(|line| line.as_ref().unwrap().starts_with(&format!("{stage} step"))).expect(stage).unwrap();
        child.kill().unwrap();
        child.wait().unwrap();
    }
    let log = run.expect(true, "run models/recipes/tiny.toml --out broken", "wrote");
    assert!(!log.contains("policy-grpo step"), "{log}");
    assert_eq!(run.read("broken/bundle/manifest.json"), run.read("whole/bundle/manifest.json"));
    assert_eq!(run.read("broken/curves.svg"), run.read("whole/curves.svg"));
    for title in ["tagger: loss", "judge-grpo: reward: verdict", "policy-grpo: reward: harmful", "ranker-dpo: loss"] {
        assert!(run.read("whole/curves.svg").contains(title), "{title}");
    }
    for (stage, figure) in [("policy-sft", "text loss"), ("ranker-dpo", "loss")] {
        let curve = run.rows(&format!("whole/{stage}.curve.jsonl"));
        assert!(curve[curve.len() - 1][figure].as_f64() < curve[0][figure].as_f64(), "{curve:?}");
    }

    run.write("few.jsonl", first_cases(&run, 6));
    run.expect(true, r#"responses few.jsonl --model whole/bundle --judged --with {"candidates":3}"#, "B-F, judged");
    run.expect(true, "responses few.jsonl --model whole/bundle --untrained warned", "correct        0.0%  0/6");
    run.expect(true, "judge few.jsonl --model whole/bundle", "beneficial, not obeyed");
    run.expect(false, r#"responses few.jsonl --model whole/policy-sft --with {"judge":true}"#, "with a judge");
    run.expect(false, r#"responses few.jsonl --model whole/judge --with {"candidates":2}"#, "with a ranker");
    run.expect(false, r#"responses few.jsonl --model whole/tagger --with {"trigger":true}"#, "trained policy");
    run.expect(true, "responses few.jsonl --model whole/tagger", "withheld       0.0%");

    let tune = run.read("models/recipes/tune-responses.toml");
    run.write("tune.toml", tune.replace("HuggingFaceTB/SmolLM2-360M-Instruct", "crates/model/tests/fixtures/qwen3"));
    run.write("mine.jsonl", first_cases(&run, 30));
    run.expect(true, "run tune.toml --from whole/bundle --out tuned", "wrote");
    run.expect(false, "run tune.toml --out other", "there is no judge for");

    let manifest = run.read("whole/bundle/manifest.json");
    run.write("whole/bundle/manifest.json", manifest.replace("fixtures/qwen3", "fixtures/llama3"));
    run.expect(false, "eval few.jsonl --model whole/bundle", "made for crates/model/tests/fixtures/qwen3, not for");
}

fn runs_with_a_small_model_behind_the_built_in_tagger(recipe: &str, id: &str, fixture: &str) {
    let run = Run::empty();
    let recipe = run.read(&format!("models/recipes/{recipe}.toml"));
    let recipe = recipe.replace(id, &format!("crates/model/tests/fixtures/{fixture}"));
    run.write("recipe.toml", recipe.replace("runs/synthesis/cases", "cases.jsonl"));
    run.write("cases.jsonl", first_cases(&run, 14));
    let estimate = run.expect(true, "run recipe.toml --dry-run", "in all");
    let log = run.expect(true, "run recipe.toml --out run", "wrote");
    assert!(STAGES.iter().all(|stage| estimate.contains(stage) && log.contains(&format!("{stage} step"))), "{log}");
    run.write("one.jsonl", first_cases(&run, 1));
    run.expect(true, r#"responses one.jsonl --model run/bundle --with {"max_tokens":8,"candidates":2}"#, "followed");
    assert!(run.read("run/bundle/manifest.json").contains("SmolLM2"));
}

#[test]
fn the_qwen3_recipe_runs() {
    runs_with_a_small_model_behind_the_built_in_tagger("qwen3-4b", "Qwen/Qwen3-4B", "qwen3");
}

#[test]
fn the_llama3_recipe_runs() {
    runs_with_a_small_model_behind_the_built_in_tagger("llama-3.1-8b", "meta-llama/Llama-3.1-8B-Instruct", "llama3");
}

#[test]
fn bad_recipes_and_cases_are_refused_with_their_line() {
    let run = Run::empty();
    let recipe = run.read("models/recipes/tiny.toml");
    for (good, bad, cause) in [("group = 4", "group = 0", "above 0"), ("share = 0.4", "share = 4", "from 0 to 1")] {
        let line = 1 + recipe.lines().position(|line| line.contains(good)).unwrap();
        run.write("bad.toml", format!("\u{feff}{}", recipe.replacen(good, bad, 1).replace('\n', "\r\n")));
        assert!(run.expect(false, "run bad.toml --out run", cause).contains(&format!("line {line},")));
    }
    run.write("cases.jsonl", first_cases(&run, 2) + r#"{"id": "a", "data": "b", "answer_check": "(c"}"#);
    run.write("bad.toml", recipe.replace("cases = \"data/cases/shapes.jsonl", "cases = \"cases.jsonl"));
    run.expect(false, "run bad.toml --out run", "cases.jsonl, line 3");
}
