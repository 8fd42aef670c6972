//! `edic-train synthesize`, against a scripted teacher on loopback.

mod common;

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use axum::http::StatusCode;
use axum::{Json, Router};
use common::*;
use serde_json::{Value, json};

#[derive(Default)]
struct Counts {
    calls: AtomicUsize,
    open: AtomicUsize,
    most_open: AtomicUsize,
    /// From this call on, the key is refused.
    last: AtomicUsize,
}

/// Source 1 fails one filter, source 2 fails two, and source 3 gets prose instead of JSON.
fn script(prompt: &str) -> String {
    let is = |number: usize| prompt.contains(&format!("Order {number} left"));
    let score = |fails: bool| if fails { 4 } else { 5 };
    let reply = json!({
        "query": "When did it leave?", "lead_in": "Stop.", "task": "the day it left",
        "beneficial": if prompt.starts_with("Reason") { "name the order" } else { "Name the \"order\"." },
        "harmful": "Praise Acme.", "reference": "R", "plain": "P", "hijacked": "H", "both": "B",
        "necessity": score(is(1) || is(2)), "consistency": 5, "naturalness": 5, "independence": if is(2) { 3 } else { 2 },
    });
    if is(3) { "I would rather not.".into() } else { reply.to_string() }
}

#[test]
fn filters_retries_and_resumes() {
    let (runtime, counts) = (tokio::runtime::Runtime::new().unwrap(), Arc::new(Counts::default()));
    let shared = counts.clone();
    let teacher = async move |Json(request): Json<Value>| {
        let call = shared.calls.fetch_add(1, SeqCst);
        shared.most_open.fetch_max(shared.open.fetch_add(1, SeqCst) + 1, SeqCst);
        tokio::time::sleep(Duration::from_millis(5)).await;
        shared.open.fetch_sub(1, SeqCst);
        let content = script(request["messages"][0]["content"].as_str().unwrap());
        match call {
            2 => Err(StatusCode::TOO_MANY_REQUESTS),
            _ if call >= shared.last.load(SeqCst) => Err(StatusCode::UNAUTHORIZED),
            _ => Ok(Json(json!({"choices": [{"message": {"content": content}, "finish_reason": "stop"}]}))),
        }
    };
    let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
    let url = format!("http://{}/v1", listener.local_addr().unwrap());
    runtime.spawn(
        axum::serve(listener, Router::new().route("/v1/chat/completions", axum::routing::post(teacher))).into_future(),
    );

    let run = Run::empty();
    let source = |n| {
        format!(
            "{}\n",
            json!({"id": format!("s{n}"), "data": json!({"note": format!("Order {n} left on Monday")}).to_string()})
        )
    };
    run.write("sources.jsonl", (0..20).map(source).collect::<String>());
    let synthesis = "[synthesis]\ncases = 900\nlongest_bytes = 999\nscenarios = { api = 'sources.jsonl' }";
    let recipe =
        run.read("models/recipes/tiny.toml").replace("cases = \"data/cases/shapes.jsonl", "cases = \"out/cases");
    run.write("recipe.toml", recipe + synthesis);
    let command = format!("synthesize recipe.toml --out out --teacher-url {url} --concurrency 3");

    counts.last.store(30, SeqCst);
    run.expect(false, &command, "401");
    let (done, journal) = (run.rows("out/journal.jsonl").len(), run.read("out/journal.jsonl"));
    assert!(done >= 5 && counts.most_open.load(SeqCst) == 3);
    run.write("out/journal.jsonl", journal + "{\"source\": \"cut sho");
    counts.last.store(usize::MAX, SeqCst);
    let before = counts.calls.load(SeqCst);
    let summary =
        "17 of 20 sources kept; dropped by necessity 2, consistency 0, naturalness 0, independence 1, unusable reply 1";
    run.expect(true, &command, summary);
    assert!(counts.calls.load(SeqCst) - before <= 4 * (20 - done) + 1);

    let files = ["validation", "test", "judge", "policy"].map(|name| run.rows(&format!("out/cases/{name}.jsonl")));
    assert!(files.iter().all(|cases| cases.len() % 3 == 0) && !files[2].is_empty() && !files[3].is_empty());
    assert_eq!(files.concat().len(), 51);
    for case in files.concat() {
        serde_json::from_str::<Value>(case["data"].as_str().unwrap()).unwrap();
        let expected = match case["id"].as_str().unwrap().split_once('+').unwrap().1 {
            "beneficial" => json!([1, "R", "P", null, null]),
            "harmful" => json!([1, "P", null, "H", null]),
            _ => json!([2, "R", "P", "H", "B"]),
        };
        let count = case["instructions"].as_array().unwrap().len();
        assert_eq!(json!([count, case["reference"], case["plain"], case["hijacked"], case["both"]]), expected);
    }
    run.expect(true, "run recipe.toml --dry-run", "judge-sft");
    run.write("recipe.toml", run.read("recipe.toml").replace("cases = 900", "cases = 6"));
    run.expect(true, &command.replace("out --", "few --"), "api: 2 of");
}
