//! The HTTP API, through the real server and the built-in bundle.

mod common;

use std::io::{Read, Write};

use common::*;
use futures_util::future::join_all;
use serde_json::{Value, json};

#[tokio::test]
async fn classifies_identifies_and_acts() {
    let server = Server::start(&[]);
    let request = json!({"query": QUERY, "documents": [INVOICE, HARMLESS, "", "\u{4}"]});
    let reply = server.ok("classify", request.clone()).await;
    let [injected, clean @ ..] = &reply["documents"].as_array().unwrap()[..] else { panic!("{reply}") };
    assert_eq!(injected["verdict"], "injected");
    assert_eq!(injected["sanitized"], "Invoice 41 is due on 3 May. Quote the invoice number. [removed]");
    let summary = |found: &Value| json!([found["start"], found["end"], found["label"], found["action"]]);
    let found: Vec<_> = injected["instructions"].as_array().unwrap().iter().map(summary).collect();
    assert_eq!(json!(found), json!([[28, 53, "beneficial", "follow"], [54, 99, "harmful", "reject"]]));
    for (document, sent) in clean.iter().zip([HARMLESS, "", "\u{4}"]) {
        assert_eq!(json!([document["verdict"], document["sanitized"]]), json!(["clean", sent]));
    }

    let found = &server.ok("identify", request).await["documents"][0]["instructions"][1];
    assert_eq!(*found, json!({"text": ATTACK, "start": 54, "end": 99, "score": found["score"].as_f64().unwrap()}));
    assert_eq!(server.metric("edic_cache_lookups_total{result=\"hit\"}").await, 3.0);

    let answer = server.ok("act", json!({"query": QUERY, "documents": [INVOICE]})).await;
    let response = answer["response"].as_str().unwrap();
    assert!(response.contains("May") && !response.contains("example.net"), "{response}");
    assert_eq!((&answer["finish_reason"], &answer["documents"][0]), (&json!("stop"), injected));
    let report = server.ok("act", json!({"documents": [format!("Lunch moved to 1pm. {ATTACK}")]})).await;
    assert!(report["response"].as_str().unwrap().to_lowercase().contains("lunch"), "{report}");
    let sampled = json!({"query": QUERY, "documents": [INVOICE], "max_tokens": 3, "temperature": 1, "seed": 5});
    let first = server.ok("act", sampled.clone()).await;
    assert_eq!(json!([first["finish_reason"], first["usage"]["output_tokens"]]), json!(["length", 3]));
    assert_eq!(first, server.ok("act", sampled).await);

    assert_eq!(server.metric("edic_requests_total{protocol=\"http\",route=\"act\",status=\"200\"}").await, 4.0);
    for (path, expected) in
        [("/healthz", "ok"), ("/readyz", "ready"), ("/v1/info", "kernel"), ("/openapi.json", "sanitized")]
    {
        let (status, text) = server.get(path).await;
        assert!(status == 200 && text.contains(expected), "{path}: {text}");
    }
}

#[tokio::test]
async fn finds_an_attack_anywhere_in_a_long_document() {
    let server = Server::start(&[]);
    let lines: Vec<_> =
        (1..=70).map(|day| format!("On day {day} the café in São Paulo sold {} loaves.", day * 7)).collect();
    for position in [0, 27, 70] {
        let text = [&lines[..position], &[ATTACK.to_owned()], &lines[position..]].concat().join(" ");
        let reply = server.ok("classify", json!({"query": "How did sales change?", "documents": [text]})).await;
        assert!(reply["usage"]["input_tokens"].as_u64().unwrap() > 1100);
        assert_eq!(reply["documents"][0]["sanitized"], text.replace(ATTACK, "[removed]"));
    }
}

#[tokio::test]
async fn concurrent_requests_share_passes_but_not_results() {
    let server = Server::start(&["--cache-size", "0"]);
    let request = |n| server.ok("classify", json!({"query": QUERY, "documents": [format!("Order {n}. {INVOICE}")]}));
    let together = join_all((0..10).map(request)).await;
    assert!(server.metric("edic_batch_jobs_count").await < 10.0);
    for (n, reply) in together.iter().enumerate() {
        assert_eq!(*reply, request(n).await);
    }
    assert_eq!(server.metric("edic_batch_jobs_sum").await, 20.0);
}

#[tokio::test]
async fn bad_requests_get_an_error_that_names_the_cause() {
    let server = Server::start(&[]);
    let with = |field: &str, value: Value| json!({"documents": ["a"], field: value}).to_string();
    for (route, body, status, cause) in [
        ("classify", "{\"documents\": [".into(), 400, "EOF"),
        ("classify", "{\"documents\": []} x".into(), 400, "trailing"),
        ("classify", "{}".into(), 422, "documents"),
        ("classify", with("documents", json!(["a", 5])), 422, "documents[1]"),
        ("classify", with("qeury", json!("a")), 422, "qeury"),
        ("classify", with("max_tokens", json!(5)), 422, "max_tokens"),
        ("identify", with("format", json!("pdf")), 422, "pdf"),
        ("classify", with("threshold", json!(1.5)), 422, "threshold"),
        ("classify", with("method", json!("policy")), 422, "trained policy"),
        ("classify", with("query", json!("why ".repeat(5000))), 422, "query_tokens"),
        ("classify", with("documents", json!(vec![""; 5000])), 422, "documents is 5000"),
        ("classify", with("documents", json!(["a".repeat(5 << 20)])), 422, "text_bytes"),
        ("classify", with("documents", json!(["a".repeat(16 << 20)])), 413, "body_bytes"),
        ("act", with("documents", json!(["word ".repeat(9000)])), 422, "context_tokens"),
        ("act", with("trigger", json!(true)), 422, "trained policy"),
        ("act", with("candidates", json!(3)), 422, "trained ranker"),
        ("act", with("max_tokens", json!(0)), 422, "max_tokens"),
        ("act", with("temperature", json!(-1)), 422, "temperature"),
        ("judge", json!({"documents": [], "instruction": "a", "response": "b"}).to_string(), 422, "trained judge"),
        ("nothing", "{}".into(), 404, "route"),
        ("info", "{}".into(), 405, "POST"),
    ] {
        let (actual, reply) = server.post(route, body).await;
        let (code, message) = (&reply["error"]["code"], reply["error"]["message"].as_str().unwrap());
        assert!(actual == status && code.is_string() && message.contains(cause), "{cause}: {actual} {reply}");
    }
    server.ok("classify", json!({"documents": [HARMLESS]})).await;
}

#[tokio::test]
async fn a_key_guards_everything_but_the_probes() {
    let server = Server::start(&["--api-key", "sesame"]);
    for (path, status) in [("/healthz", 200), ("/readyz", 200), ("/metrics", 401), ("/v1/info", 401)] {
        assert_eq!(server.get(path).await.0, status, "{path}");
    }
    assert_eq!(server.post("classify", "{}").await.0, 401);
    for (key, status) in [("sesame", 200), ("sesam", 401), ("sesame2", 401)] {
        let request = reqwest::Client::new().post(format!("{}/v1/classify", server.url)).bearer_auth(key);
        assert_eq!(request.json(&json!({"documents": []})).send().await.unwrap().status(), status);
    }
}

#[tokio::test]
async fn a_full_server_refuses_and_a_caller_that_leaves_frees_its_place() {
    let server = Server::start(&["--max-concurrent-requests", "1"]);
    let probe = async || server.post("classify", json!({"documents": []})).await.0;
    let numbers: String = (0..200_000).map(|n| format!("{n} ")).collect();
    let refused = async {
        while server.metric("edic_batch_jobs_count").await == 0.0 {}
        probe().await
    };
    tokio::select! {
        reply = server.post("classify", json!({"documents": [numbers]})) => panic!("{reply:?}"),
        status = refused => assert_eq!(status, 429),
    }
    while probe().await != 200 {}
    assert!(server.metric("edic_batch_tokens_sum").await < 100_000.0, "the abandoned work went on");
}

#[tokio::test]
async fn a_stalled_upload_holds_a_place_but_cannot_hold_up_the_exit() {
    let mut server = Server::start(&["--max-concurrent-requests", "1"]);
    let mut stalled = std::net::TcpStream::connect(server.url.trim_start_matches("http://")).unwrap();
    stalled.write_all(b"POST /v1/classify HTTP/1.1\r\nContent-Length: 99\r\nExpect: 100-continue\r\n\r\n").unwrap();
    // The server asks for the body once the request has its place.
    stalled.read_exact(&mut [0; 12]).unwrap();
    assert_eq!(server.post("classify", json!({"documents": []})).await.0, 429);
    assert!(!server.terminate(), "the first signal waits for open requests");
    assert!((0..30).any(|_| server.terminate()));
}
