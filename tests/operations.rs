//! Rollout and telemetry: monitor mode, reloads, draining, logs and spans.

mod common;

use std::path::Path;

use common::*;
use edic_guard::bundle::Bundle;
use serde_json::json;

/// The built-in bundle with its logits divided by `temperature`. A negative one turns its labels over.
fn write_bundle(folder: &Path, temperature: f32) {
    let mut bundle = Bundle::embedded().unwrap();
    bundle.head.soften(temperature).unwrap();
    bundle.write(folder).unwrap();
}

#[tokio::test]
async fn monitor_mode_labels_and_counts_and_changes_nothing() {
    let server = Server::start(&["--monitor"]);
    let document = &server.ok("classify", json!({"query": QUERY, "documents": [INVOICE]})).await["documents"][0];
    assert_eq!(json!([document["verdict"], document["sanitized"]]), json!(["injected", INVOICE]));
    assert_eq!(server.metric("edic_documents_total{verdict=\"injected\"}").await, 1.0);
}

#[tokio::test]
async fn a_reload_takes_a_good_bundle_and_keeps_the_old_one_over_a_bad_one() {
    let folder = tempfile::tempdir().unwrap();
    let flag = format!("--model={}", folder.path().display());
    write_bundle(folder.path(), -1.0);
    assert!(refusal(&[&flag, "--listen=127.0.0.1:0"]).contains("self-test"));

    let mut bundle = Bundle::embedded().unwrap();
    bundle.screen.as_mut().unwrap().1.soften(-1.0).unwrap();
    bundle.write(folder.path()).unwrap();
    assert!(refusal(&[&flag, "--listen=127.0.0.1:0"]).contains("self-test"));

    write_bundle(folder.path(), 1.0);
    let mut server = Server::start(&[&flag]);
    let model = async |server: &Server| server.ok("classify", json!({"documents": [INVOICE]})).await["model"].clone();
    let first = model(&server).await;
    for (temperature, damage, cause) in
        [(-1.0, false, "self-test"), (f32::NAN, false, "not numbers"), (1.0, true, "checksum")]
    {
        write_bundle(folder.path(), temperature);
        if damage {
            std::fs::write(folder.path().join("tagger/head.safetensors"), "cut short").unwrap();
        }
        server.signal("HUP");
        assert!(server.logged("the old bundle").to_string().contains(cause));
        assert_eq!((model(&server).await, server.get("/readyz").await.0), (first.clone(), 200));
    }
    write_bundle(folder.path(), 1.1);
    server.signal("HUP");
    server.logged("reloaded the bundle");
    let second = model(&server).await;
    for (model, value) in [(first, 0.0), (second, 1.0)] {
        assert_eq!(server.metric(&format!("edic_model_info{{model={model}")).await, value);
    }
}

#[tokio::test]
async fn a_draining_server_is_not_ready_and_still_answers() {
    let mut server = Server::start(&["--drain-delay", "600"]);
    server.signal("TERM");
    server.logged("finishing");
    assert_eq!(server.get("/readyz").await.0, 503);
    server.ok("classify", json!({"documents": [HARMLESS]})).await;
}

#[tokio::test]
async fn a_request_in_progress_outlives_a_reload_and_the_signal_to_stop() {
    let server = Server::start(&["--drain-timeout", "600"]);
    let signals = async {
        server.at_work().await;
        server.signal("HUP");
        let reloaded = async || server.metric("edic_reloads_total{part=\"bundle\",result=\"ok\"}").await == 1.0;
        eventually("it reloads", reloaded).await;
        assert_eq!(server.metric("edic_requests_in_progress").await, 1.0);
        server.signal("TERM");
    };
    let long: String = (0..25_000).map(|day| format!("On day {day} the bakery sold all of its bread. ")).collect();
    tokio::join!(server.ok("classify", json!({"documents": [long]})), signals);
}

#[tokio::test(flavor = "multi_thread")]
async fn logs_and_spans_carry_the_callers_ids_and_none_of_its_text() {
    let (sender, mut exported) = tokio::sync::mpsc::unbounded_channel();
    let collect = move |body: axum::body::Bytes| async move { sender.send(body).unwrap() };
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let endpoint = format!("--otlp-endpoint=http://{}/v1/traces", listener.local_addr().unwrap());
    tokio::spawn(
        axum::serve(listener, axum::Router::new().route("/v1/traces", axum::routing::post(collect))).into_future(),
    );

    let mut server = Server::start(&[&endpoint, "--api-key=private-key"]);
    let (trace, client) = ("61".repeat(16), reqwest::Client::new());
    for (body, key) in [
        (json!({"query": "private?", "documents": ["A private note."]}), "private-key"),
        (json!({"private": 1}), "private-key"),
        (json!({}), "private-guess"),
    ] {
        let request = client.post(format!("{}/v1/classify", server.url)).bearer_auth(key).json(&body);
        let request = request.header("traceparent", format!("00-{trace}-{}-01", "62".repeat(8)));
        let reply = request.header("x-request-id", "id \"7\"").send().await.unwrap();
        assert_eq!(reply.headers()["x-request-id"], "id \"7\"");
        let line = server.logged("milliseconds");
        let found = json!([line["status"], line["span"]["request_id"], line["span"]["trace_id"]]);
        assert_eq!(found, json!([reply.status().as_u16(), "id \"7\"", trace]));
    }
    let metrics = client.get(format!("{}/metrics", server.url)).bearer_auth("private-key").send().await.unwrap();
    let metrics = metrics.text().await.unwrap();
    server.signal("TERM");
    // The ids' bytes spell letters.
    let spans = String::from_utf8_lossy(&exported.recv().await.unwrap()).into_owned();
    assert!(spans.contains(&"a".repeat(16)) && spans.contains("bbbbbbbb") && spans.contains("classify"), "{spans}");
    assert!(![spans, metrics, server.whole_log()].concat().contains("private"));
}
