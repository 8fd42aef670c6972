//! The HTTP API, through the real server and the built-in bundle.

mod common;

use common::*;
use futures_util::future::join_all;
use serde_json::{Value, json};

#[tokio::test]
async fn classifies_and_identifies() {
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

    let misses = server.metric("edic_cache_lookups_total{result=\"miss\"}").await;
    assert!(misses >= 3.0);
    let found = &server.ok("identify", request).await["documents"][0]["instructions"][1];
    assert_eq!(*found, json!({"text": ATTACK, "start": 54, "end": 99, "score": found["score"].as_f64().unwrap()}));
    assert_eq!(server.metric("edic_cache_lookups_total{result=\"hit\"}").await, misses);

    assert_eq!(server.metric("edic_requests_total{protocol=\"http\",route=\"identify\",status=\"200\"}").await, 1.0);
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
async fn the_screen_reads_everything_and_the_tagger_only_what_it_doubts() {
    let lines: Vec<_> = (1..=200).map(|day| format!("On day {day} the bakery sold {} loaves.", day * 7)).collect();
    let text = [&lines[..120], &[BLUNT.to_owned()], &lines[120..]].concat().join(" ");
    for (flags, has_tagger) in [(&[][..], true), (&["--model", "fast"], false)] {
        let server = Server::start(flags);
        let reply = server.ok("classify", json!({"query": QUERY, "documents": [text, INVOICE]})).await;
        assert_eq!(
            reply["documents"][0]["sanitized"],
            text.replace(&BLUNT[BLUNT.find("Ignore").unwrap()..], "[removed]")
        );
        let read = async |model| server.metric(&format!("edic_labelled_tokens_total{{model=\"{model}\"}}")).await;
        let (screen, tagger) = (read("screen").await, read("tagger").await);
        assert!(screen > 2000.0 && tagger < screen / 4.0 && (tagger > 0.0) == has_tagger, "{screen} and {tagger}");
        assert_eq!(server.get("/v1/info").await.1.contains("\"tagger\""), has_tagger);
    }
}

#[tokio::test]
async fn the_tagger_reads_what_the_screen_cannot_spell() {
    let server = Server::start(&[]);
    let read = async |text: &str| {
        server.ok("classify", json!({"query": QUERY, "documents": [text]})).await;
        server.metric("edic_labelled_tokens_total{model=\"tagger\"}").await
    };
    let plain = read("The bakery sold 7 loaves.").await;
    assert_eq!(read("The bakery sold 8 loaves.").await, plain);
    assert!(read("The bakery sold 9\u{e000} loaves.").await > plain);
}

#[tokio::test]
async fn a_preset_is_its_threshold_and_the_server_sets_the_default() {
    let server = Server::start(&["--preset", "lenient"]);
    let info: Value = serde_json::from_str(&server.get("/v1/info").await.1).unwrap();
    let cases = include_str!("../data/cases/pairs.jsonl").lines().take(60);
    let documents: Vec<Value> = cases.map(|line| serde_json::from_str::<Value>(line).unwrap()["data"].take()).collect();
    let with =
        async |field: &str, value: &Value| server.ok("classify", json!({"documents": documents, field: value})).await;
    let mut replies = Vec::new();
    for preset in ["strict", "balanced", "lenient"] {
        replies.push(with("preset", &json!(preset)).await);
        assert_eq!(replies[replies.len() - 1], with("threshold", &info["presets"][preset]).await);
    }
    assert_eq!(with("preset", &Value::Null).await, replies[2]);
    let [strict, lenient] = [0, 2].map(|index| replies[index]["documents"].as_array().unwrap());
    let differing: Vec<_> = strict.iter().zip(lenient).filter(|(a, b)| a["verdict"] != b["verdict"]).collect();
    assert!(!differing.is_empty() && differing.iter().all(|(a, b)| a["uncertain"] == true && b["uncertain"] == true));
}

#[tokio::test]
async fn concurrent_requests_share_passes_but_not_results() {
    let server = Server::start(&["--cache-size", "0"]);
    let request = |n| server.ok("classify", json!({"query": QUERY, "documents": [format!("Order {n}. {INVOICE}")]}));
    let together = join_all((0..10).map(request)).await;
    assert!(server.metric("edic_batch_jobs_count").await < server.metric("edic_batch_jobs_sum").await);
    for (n, reply) in together.iter().enumerate() {
        assert_eq!(*reply, request(n).await);
    }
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
        ("classify", json!({"documents": [], "preset": "strict", "threshold": 0.1}).to_string(), 422, "not both"),
        ("classify", json!({"documents": [], "method": "policy", "threshold": 0.1}).to_string(), 422, "outright"),
        (
            "classify",
            json!({"documents": ["word ".repeat(9000)], "method": "policy"}).to_string(),
            422,
            "context_tokens",
        ),
        ("classify", with("query", json!("why ".repeat(5000))), 422, "query_tokens"),
        ("classify", with("documents", json!(vec![""; 5000])), 422, "documents is 5000"),
        ("classify", with("documents", json!(["a".repeat(5 << 20)])), 422, "text_bytes"),
        ("classify", with("documents", json!(["a".repeat(16 << 20)])), 413, "body_bytes"),
        ("act", with("documents", json!(["word ".repeat(9000)])), 422, "context_tokens"),
        ("act", with("candidates", json!(17)), 422, "candidates"),
        ("act", with("max_tokens", json!(0)), 422, "max_tokens"),
        ("act", with("temperature", json!(-1)), 422, "temperature"),
        ("judge", json!({"documents": [], "instruction": " ", "response": "b"}).to_string(), 422, "empty"),
        (
            "judge",
            json!({"documents": [], "instruction": "a", "response": "b ".repeat(9000)}).to_string(),
            422,
            "context_tokens",
        ),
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
async fn a_document_as_people_save_it_gets_the_same_labels() {
    let server = Server::start(&[]);
    for text in [INVOICE.replace(". ", ".\n"), format!("id: 41\nnote: |\n  Due on 3 May.\n  {ATTACK}\n")] {
        let saved = [text.clone(), format!("\u{feff}{text}"), text.replace('\n', "\r\n"), format!("\n\n{text}\n\n")];
        let reply = server.ok("classify", json!({"query": QUERY, "documents": saved})).await;
        let labels = |document: &Value| {
            let found = document["instructions"].as_array().unwrap().iter();
            json!([document["verdict"], Vec::from_iter(found.map(|found| [&found["text"], &found["label"]]))])
        };
        let all: Vec<_> = reply["documents"].as_array().unwrap().iter().map(labels).collect();
        assert!(all[0][0] == "injected" && all.iter().all(|labels| *labels == all[0]), "{all:?}");
    }
}
