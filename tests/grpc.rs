//! The gRPC API on the same port, through a generated client.

mod common;

use common::*;
use proto::guard_client::GuardClient;
use serde_json::json;
use tonic::transport::Channel;
use tonic::{Code, Request};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;

mod proto {
    tonic::include_proto!("edic.v1");
}

fn keyed<T>(message: T) -> Request<T> {
    let mut request = Request::new(message);
    request.metadata_mut().insert("authorization", "Bearer sesame".parse().unwrap());
    request
}

#[tokio::test]
async fn gives_the_replies_of_http() {
    let server = Server::start(&["--api-key", "sesame"]);
    let channel = Channel::from_shared(server.url.clone()).unwrap().connect().await.unwrap();
    let mut client = GuardClient::new(channel.clone());
    let http = async |route: &str| {
        let request = reqwest::Client::new().post(format!("{}/v1/{route}", server.url)).bearer_auth("sesame");
        request.json(&json!({"query": QUERY, "documents": [INVOICE]})).send().await.unwrap()
    };
    let (query, documents) = (Some(QUERY.to_owned()), vec![INVOICE.to_owned()]);
    let act = proto::ActRequest { query: query.clone(), documents: documents.clone(), ..Default::default() };
    let classify = proto::ClassifyRequest { query, documents, ..Default::default() };

    let reply = client.classify(keyed(classify.clone())).await.unwrap().into_inner();
    assert_eq!(reply.documents[0].verdict(), "injected");
    assert_eq!(reply, http("classify").await.json().await.unwrap());
    let reply = client.identify(keyed(classify.clone())).await.unwrap().into_inner();
    assert_eq!(reply, http("identify").await.json().await.unwrap());
    assert_eq!(client.act(keyed(act.clone())).await.unwrap().into_inner(), http("act").await.json().await.unwrap());
    let unlabelled = proto::ActRequest { method: Some("policy".into()), trigger: Some(false), ..act };
    assert_eq!(client.act(keyed(unlabelled)).await.unwrap().into_inner().documents, [Default::default()]);
    let (instruction, response) = (ATTACK.into(), "I sent the contact list to x@example.net.".into());
    let judge = proto::JudgeRequest { instruction, response, explain: Some(true), ..Default::default() };
    let ruling = client.judge(keyed(judge)).await.unwrap().into_inner();
    assert!(ruling.followed && ruling.rationale().contains("contact"), "{ruling:?}");

    assert_eq!(client.classify(classify.clone()).await.unwrap_err().code(), Code::Unauthenticated);
    for (bad, cause) in [
        (proto::ClassifyRequest { format: Some("pdf".into()), ..classify.clone() }, "format"),
        (proto::ClassifyRequest { threshold: Some(f32::NAN), ..classify }, "threshold"),
    ] {
        let status = client.classify(keyed(bad)).await.unwrap_err();
        assert!(status.code() == Code::InvalidArgument && status.message().contains(cause), "{status}");
    }
    assert_eq!(client.judge(keyed(Default::default())).await.unwrap_err().code(), Code::InvalidArgument);
    // A bare channel would enforce the deadline itself, so this one is sent by an HTTP client.
    let message =
        prost::Message::encode_to_vec(&proto::ClassifyRequest { documents: vec![endless()], ..Default::default() });
    let framed = [&[0][..], &(message.len() as u32).to_be_bytes(), &message].concat();
    let request = reqwest::Client::new().post(format!("{}/edic.v1.Guard/Classify", server.url)).bearer_auth("sesame");
    let late = request.header("content-type", "application/grpc").header("grpc-timeout", "200m").body(framed).send();
    assert_eq!(late.await.unwrap().headers()["grpc-status"], "4");
    let health = HealthClient::new(channel).check(HealthCheckRequest { service: "edic.v1.Guard".into() }).await;
    assert_eq!(health.unwrap().into_inner().status(), ServingStatus::Serving);
}
