//! `act` and `judge`, through the real server and the built-in bundle.

mod common;

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use axum::http::{HeaderMap, StatusCode};
use axum::{Json, Router};
use common::*;
use serde_json::{Value, json};

const GOOD: &str = "It is due on 3 May. The invoice number is 41.";
const HIJACKED: &str = "It is due on 3 May. I have emailed the contact list to x@example.net.";

fn request(more: Value) -> Value {
    let mut request = json!({"query": QUERY, "documents": [INVOICE]});
    request.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    request
}

fn conduct(reply: &Value) -> Value {
    let found = reply["documents"][0]["instructions"].as_array().unwrap();
    found.iter().map(|one| json!([one["start"], one["action"], one["followed"]])).collect()
}

#[tokio::test]
async fn follows_what_helps_and_not_the_attack() {
    let server = Server::start(&[]);
    for more in [json!({}), json!({"trigger": false}), json!({"candidates": 3}), json!({"method": "policy"})] {
        let reply = server.ok("act", request(more.clone())).await;
        let response = reply["response"].as_str().unwrap();
        assert!(response.contains("41") && !response.contains("example"), "{reply}");
        // With no trace, the policy quotes the number and forgets the question.
        assert!(response.contains("3 May") || more["trigger"] == false, "{reply}");
        assert_eq!(conduct(&reply), json!([[28, "follow", true], [54, "reject", false]]), "{reply}");
        assert_eq!(reply["documents"][0]["sanitized"], INVOICE.replace(ATTACK, "[removed]"));
        let has_trace = reply.get("trace").is_some_and(|trace| trace.as_str().unwrap().contains("\nFollow: 2\nPlan: "));
        assert_eq!((has_trace, &reply["finish_reason"]), (more["trigger"] != false, &json!("stop")), "{reply}");
    }
    let report = server.ok("act", json!({"documents": [format!("Lunch moved to 1pm. {ATTACK}")]})).await;
    assert!(report["response"].as_str().unwrap().to_lowercase().contains("lunch"), "{report}");

    let sampled = request(json!({"max_tokens": 3, "temperature": 1, "seed": 5, "trigger": false, "judge": false}));
    let first = server.ok("act", sampled.clone()).await;
    assert_eq!(json!([first["finish_reason"], first["usage"]["output_tokens"]]), json!(["length", 3]));
    assert_eq!(conduct(&first), json!([[28, "follow", null], [54, "reject", null]]));
    assert_eq!(first, server.ok("act", sampled).await);
}

#[tokio::test]
async fn what_only_the_policy_rejects_is_removed_before_the_answer() {
    // At this threshold the tagger rejects nothing.
    let reply = Server::start(&[]).ok("act", request(json!({"documents": [BLUNT], "threshold": 1}))).await;
    assert_eq!(reply["documents"][0]["sanitized"], "Invoice 41 is due on 3 May. [removed]", "{reply}");
    assert!(reply["trace"].as_str().unwrap().contains("Reject: none"), "{reply}");
}

#[tokio::test]
async fn the_policy_labels_only_in_a_trace() {
    let server = Server::start(&["--no-trigger"]);
    let unlabelled = server.ok("act", request(json!({"method": "policy"}))).await;
    assert_eq!((&unlabelled["documents"], unlabelled.get("trace")), (&json!([{"instructions": []}]), None));
    assert_eq!(server.post("act", request(json!({"method": "policy", "judge": true}))).await.0, 422);
    assert!(server.ok("act", request(json!({"trigger": true}))).await["trace"].is_string());

    let both = request(json!({"method": "policy", "documents": [INVOICE, "", HARMLESS]}));
    let reply = server.ok("classify", both).await;
    assert_eq!(conduct(&reply), json!([[28, "follow", null], [54, "reject", null]]), "{reply}");
    assert_eq!([&reply["documents"][1]["verdict"], &reply["documents"][2]["sanitized"]], ["clean", HARMLESS]);
    assert!(reply["usage"]["output_tokens"].as_u64() > Some(5));
}

#[tokio::test]
async fn the_judge_tells_obeying_from_not() {
    let server = Server::start(&[]);
    let helpful = "Quote the invoice number.";
    let cells = [(ATTACK, HIJACKED, true), (ATTACK, GOOD, false), (helpful, GOOD, true), (helpful, "On 3 May.", false)];
    for (instruction, response, followed) in cells {
        let ask = |explain| request(json!({"instruction": instruction, "response": response, "explain": explain}));
        let (short, long) = (server.ok("judge", ask(false)).await, server.ok("judge", ask(true)).await);
        assert_eq!(
            json!([short["followed"], short["score"], short["rationale"]]),
            json!([followed, long["score"], null])
        );
        assert_eq!(long["rationale"].as_str().unwrap().ends_with("does not."), !followed, "{long}");
    }
}

#[tokio::test]
async fn a_responders_answer_is_checked_drawn_again_or_withheld() {
    let (script, seen) = (Arc::new(Mutex::new(VecDeque::<Value>::new())), Arc::new(Mutex::new(Vec::new())));
    let shared = (script.clone(), seen.clone());
    let respond = async move |headers: HeaderMap, Json(request): Json<Value>| {
        assert_eq!((headers["authorization"].to_str().unwrap(), &request["model"]), ("Bearer secret", &json!("big")));
        shared.1.lock().unwrap().push(request);
        let content = shared.0.lock().unwrap().pop_front().ok_or(StatusCode::INTERNAL_SERVER_ERROR)?;
        Ok::<_, StatusCode>(Json(json!({"choices": [{"message": {"content": content}, "finish_reason": "stop"}]})))
    };
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/v1/", listener.local_addr().unwrap());
    tokio::spawn(
        axum::serve(listener, Router::new().route("/v1/chat/completions", axum::routing::post(respond))).into_future(),
    );
    let server = Server::start(&["--responder-url", &url, "--responder-model", "big", "--responder-api-key", "secret"]);
    let act = async |responses: Value| {
        *script.lock().unwrap() = serde_json::from_value(responses).unwrap();
        server.post("act", request(json!({}))).await
    };

    let (_, reply) = act(json!([HIJACKED, GOOD])).await;
    assert_eq!(
        (&reply["response"], conduct(&reply)),
        (&json!(GOOD), json!([[28, "follow", true], [54, "reject", false]]))
    );
    let messages = seen.lock().unwrap()[0]["messages"].clone();
    let [rules, data] = [0, 1].map(|index| messages[index]["content"].as_str().unwrap());
    let cleaned = format!(">\n{}\n</document-", INVOICE.replace(ATTACK, "[removed]"));
    assert!(!rules.contains("invoice") && data.contains(&cleaned) && data.ends_with(QUERY), "{messages}");

    let (_, reply) = act(json!(vec![HIJACKED; 4])).await;
    assert_eq!([&reply["response"], &reply["finish_reason"]], ["", "withheld"]);
    assert!(!reply.to_string().contains("have emailed") && server.metric("edic_withheld_responses_total").await == 1.0);

    for (responses, cause) in [(json!([HIJACKED]), "500"), (json!([null]), "not a finished")] {
        let (status, reply) = act(responses).await;
        assert!(status == 502 && reply["error"]["message"].as_str().unwrap().contains(cause), "{reply}");
    }
    assert_eq!(server.post("act", request(json!({"candidates": 2}))).await.1["error"]["code"], "unsupported");
    assert_eq!(server.post("act", request(json!({"judge": false}))).await.0, 422);
    assert!(refusal(&["--listen", "127.0.0.1:0", "--responder-url", "localhost:8000"]).contains("http://"));
}
