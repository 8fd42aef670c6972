//! Limits, admission, deadlines and timeouts.

mod common;

use std::io::{Read, Write};

use common::*;
use serde_json::{Value, json};

#[tokio::test]
async fn each_limit_admits_its_own_size_and_refuses_one_more() {
    let nested = |depth| (0..depth).fold("a".to_owned(), |text, _| json!([text]).to_string());
    let encoded = |rounds: usize| format!("%{}41", "25".repeat(rounds - 1));
    let padded = |bytes: usize| format!("{:bytes$}", r#"{"documents": []}"#);
    let one = |text: String| json!({"documents": [text]}).to_string();
    // Each digit is a token.
    let limits: [(&str, usize, &dyn Fn(usize) -> String); 8] = [
        ("body_bytes", 5000, &padded),
        ("documents", 3, &|n| json!({"documents": vec![""; n]}).to_string()),
        ("text_bytes", 900, &|n| one(" ".repeat(n))),
        ("query_tokens", 40, &|n| json!({"documents": [], "query": "7".repeat(n - 8)}).to_string()),
        ("input_tokens", 150, &|n| json!({"documents": ["7".repeat(n - 9)], "query": "7"}).to_string()),
        ("nesting", 3, &|n| one(nested(n))),
        ("decoding_depth", 4, &|n| one(encoded(n))),
        ("max_tokens", 2, &|n| json!({"documents": [], "max_tokens": n}).to_string()),
    ];
    let flags = limits.map(|(name, most, _)| format!("--max-{}={most}", name.replace("max_", "").replace('_', "-")));
    let server = Server::start(&[&flags.each_ref().map(String::as_str)[..], &["--max-candidates=1"]].concat());
    let info: Value = serde_json::from_str(&server.get("/v1/info").await.1).unwrap();
    let candidates = |n| json!({"documents": [], "candidates": n}).to_string();
    for (name, most, body) in limits.into_iter().chain([("candidates", 1, &candidates as _)]) {
        let route = if ["max_tokens", "candidates"].contains(&name) { "act" } else { "classify" };
        let (under, over) = (server.post(route, body(most)).await, server.post(route, body(most + 1)).await);
        assert!(info["limits"][name] == most && under.0 == 200, "{name}: {under:?}");
        assert!([413, 422].contains(&over.0) && over.1.to_string().contains(name), "{name}: {over:?}");
    }
}

#[tokio::test]
async fn a_huge_request_lets_small_ones_by_until_its_deadline() {
    let server = Server::start(&["--request-timeout", "20"]);
    let huge = async { (server.post("classify", json!({"documents": [endless()]})).await, std::time::Instant::now()) };
    let small = async {
        while server.metric("edic_batch_jobs_count").await < 2.0 {}
        (server.ok("classify", json!({"documents": [HARMLESS]})).await, std::time::Instant::now())
    };
    let (((status, reply), huge_end), (_, small_end)) = tokio::join!(huge, small);
    assert!(status == 504 && reply["error"]["code"] == "deadline_exceeded" && small_end < huge_end, "{reply}");
    while server.metric("edic_queue_depth").await > 0.0 {}
}

#[test]
fn slow_and_idle_connections_are_closed() {
    let server = Server::start(&["--idle-timeout", "0.3", "--body-timeout", "0.3"]);
    for (sent, answer) in [
        ("", ""),
        ("GET /healthz HT", ""),
        ("PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", ""),
        ("GET /healthz HTTP/1.1\r\n\r\n", "HTTP/1.1 200"),
        ("POST /v1/classify HTTP/1.1\r\nContent-Length: 99\r\n\r\n{", "HTTP/1.1 408"),
    ] {
        let (mut stream, mut reply) =
            (std::net::TcpStream::connect(&server.url["http://".len()..]).unwrap(), Vec::new());
        stream.set_read_timeout(Some(std::time::Duration::from_secs(60))).unwrap();
        stream.write_all(sent.as_bytes()).unwrap();
        stream.read_to_end(&mut reply).expect(sent);
        assert!(reply.starts_with(answer.as_bytes()), "{sent}");
    }
}

#[tokio::test]
async fn a_full_server_refuses_and_a_caller_that_leaves_frees_its_place() {
    let server = Server::start(&["--max-concurrent-requests", "1"]);
    let probe = async || server.post("classify", json!({"documents": []})).await.0;
    let refused = async {
        while server.metric("edic_requests_in_progress").await == 0.0 {}
        probe().await
    };
    tokio::select! {
        reply = server.post("classify", json!({"documents": [endless()]})) => panic!("{reply:?}"),
        status = refused => assert_eq!(status, 429),
    }
    while probe().await != 200 {}
    assert!(server.metric("edic_batch_tokens_sum").await < 100_000.0, "the abandoned work went on");
    assert_eq!(server.metric("edic_requests_total{protocol=\"http\",route=\"classify\",status=\"499\"}").await, 1.0);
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
