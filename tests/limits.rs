//! Limits, admission, deadlines and timeouts.

mod common;

use std::io::{Read, Write};

use common::*;
use serde_json::{Value, json};

/// Makes a request of a given size.
type Body<'a> = &'a dyn Fn(usize) -> String;

#[tokio::test]
async fn each_limit_admits_its_own_size_and_refuses_one_more() {
    let nested = |depth| (0..depth).fold("a".to_owned(), |text, _| json!([text]).to_string());
    let encoded = |rounds: usize| format!("%{}41", "25".repeat(rounds - 1));
    let padded = |bytes: usize| format!("{:bytes$}", r#"{"documents": []}"#);
    let one = |text: String| json!({"documents": [text]}).to_string();
    // Each digit is a token to the tagger, and each sign to the screen.
    let limits: [(&str, usize, Body); 9] = [
        ("body_bytes", 5000, &padded),
        ("documents", 3, &|n| json!({"documents": vec![""; n]}).to_string()),
        ("text_bytes", 900, &|n| one(" ".repeat(n))),
        ("query_tokens", 40, &|n| json!({"documents": [], "query": "7".repeat(n - 8)}).to_string()),
        ("input_tokens", 150, &|n| json!({"documents": ["=".repeat(n - 3)], "query": "7"}).to_string()),
        ("nesting", 3, &|n| one(nested(n))),
        ("decoding_depth", 4, &|n| one(encoded(n))),
        ("judged_instructions", 2, &|n| json!({"query": "Due?", "documents": vec![BLUNT; n]}).to_string()),
        ("max_tokens", 2, &|n| json!({"documents": [], "max_tokens": n}).to_string()),
    ];
    let flags = limits.map(|(name, most, _)| format!("--max-{}={most}", name.replace("max_", "").replace('_', "-")));
    let server = Server::start(&[&flags.each_ref().map(String::as_str)[..], &["--max-candidates=1"]].concat());
    let info: Value = serde_json::from_str(&server.get("/v1/info").await.1).unwrap();
    let candidates = |n| json!({"documents": [], "candidates": n}).to_string();
    for (name, most, body) in limits.into_iter().chain([("candidates", 1, &candidates as _)]) {
        let route =
            if ["judged_instructions", "max_tokens", "candidates"].contains(&name) { "act" } else { "classify" };
        let (under, over) = (server.post(route, body(most)).await, server.post(route, body(most + 1)).await);
        assert!(info["limits"][name] == most && under.0 == 200, "{name}: {under:?}");
        assert!([413, 422].contains(&over.0) && over.1.to_string().contains(name), "{name}: {over:?}");
    }
}

#[tokio::test]
async fn the_screen_counts_all_of_a_query_and_characters_that_it_cannot_spell() {
    let server = Server::start(&["--model=fast", "--max-query-tokens=200", "--max-input-tokens=1000"]);
    for (name, request) in [
        ("query_tokens", json!({"documents": [HARMLESS], "query": "why ".repeat(201)})),
        ("input_tokens", json!({"documents": ["\u{e000}\t".repeat(1001)]})),
    ] {
        let (status, reply) = server.post("classify", request).await;
        assert!(status == 422 && reply.to_string().contains(name), "{name}: {status} {reply}");
    }
}

#[tokio::test]
async fn a_huge_request_lets_small_ones_by() {
    let server = Server::start(&[]);
    let small = async {
        server.at_work().await;
        server.ok("classify", json!({"documents": [HARMLESS]})).await
    };
    tokio::select! {
        reply = server.post("classify", json!({"documents": [endless()]})) => panic!("{reply:?}"),
        reply = small => assert_eq!(reply["documents"][0]["verdict"], "clean"),
    }
}

#[tokio::test]
async fn a_deadline_is_an_error_and_ends_the_work() {
    let server = Server::start(&["--request-timeout", "3"]);
    let (status, reply) = server.post("classify", json!({"documents": [endless()]})).await;
    assert!(status == 504 && reply["error"]["code"] == "deadline_exceeded", "{reply}");
    comes_to_rest(&server).await;
}

/// The queue empties long before all of an endless document can have been read.
async fn comes_to_rest(server: &Server) {
    eventually("the queue empties", async || server.metric("edic_queue_depth").await == 0.0).await;
    let tokens = server.metric("edic_batch_tokens_sum").await;
    tokio::time::sleep(std::time::Duration::from_secs(2)).await;
    assert!(server.metric("edic_batch_tokens_sum").await <= tokens + 1100.0 && tokens < 1e6, "the work went on");
    assert_eq!(server.metric("edic_queue_depth").await, 0.0);
}

#[tokio::test]
async fn a_client_that_writes_a_large_body_before_it_reads_gets_its_refusal() {
    let server = Server::start(&["--max-body-bytes=9000", "--max-concurrent-bytes=9000"]);
    let send = |length: usize, sent: usize| {
        let mut stream = std::net::TcpStream::connect(&server.url["http://".len()..]).unwrap();
        write!(stream, "POST /v1/classify HTTP/1.1\r\nContent-Length: {length}\r\n\r\n{}", " ".repeat(sent)).unwrap();
        stream
    };
    let mut status = [0; 12];
    send(20 << 20, 20 << 20).read_exact(&mut status).unwrap();
    assert_eq!(&status, b"HTTP/1.1 413");

    let _holder = send(9000, 8999);
    let refused = async || server.post("classify", "{}").await.1.to_string().contains("max_concurrent_bytes");
    eventually("the bytes are in use", refused).await;
}

#[test]
fn slow_and_idle_connections_are_closed() {
    let server = Server::start(&["--idle-timeout", "1", "--body-timeout", "0.3"]);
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
        server.at_work().await;
        probe().await
    };
    tokio::select! {
        reply = server.post("classify", json!({"documents": [endless()]})) => panic!("{reply:?}"),
        status = refused => assert_eq!(status, 429),
    }
    eventually("the place is free", async || probe().await == 200).await;
    comes_to_rest(&server).await;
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
