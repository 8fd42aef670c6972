//! Keys, TLS and the addresses that the server will listen on.

mod common;

use common::*;
use serde_json::json;

async fn status(url: &str, key: &str) -> u16 {
    reqwest::Client::new().get(format!("{url}/v1/info")).bearer_auth(key).send().await.unwrap().status().as_u16()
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
async fn keys_rotate_without_a_restart_and_an_emptied_file_opens_nothing() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "\u{feff}old\r\n\r\n# note\r\nnew\r\n").unwrap();
    let mut server = Server::start(&["--api-key", "a,b", "--api-key-file", file.path().to_str().unwrap()]);
    let url = server.url.clone();
    let statuses =
        async || futures_util::future::join_all(["a", "b", "old", "new", "# note"].map(|key| status(&url, key))).await;
    assert_eq!(statuses().await, [200, 200, 200, 200, 401]);
    for (contents, message) in [("new", "reloaded the credentials"), ("\n", "holds no key")] {
        std::fs::write(&file, contents).unwrap();
        server.signal("HUP");
        server.logged(message);
        assert_eq!(statuses().await, [200, 200, 401, 200, 401]);
    }
}

#[tokio::test]
async fn serves_tls_and_gives_metrics_an_open_address_of_their_own() {
    let (folder, made) =
        (tempfile::tempdir().unwrap(), rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap());
    let [cert, key] = [("cert", made.cert.pem()), ("key", made.signing_key.serialize_pem())].map(|(name, pem)| {
        std::fs::write(folder.path().join(name), pem).unwrap();
        format!("--tls-{name}={}", folder.path().join(name).display())
    });
    let server = Server::start(&[&cert, &key, "--api-key=sesame", "--metrics-listen=127.0.0.1:0"]);
    let client = reqwest::Client::builder().tls_certs_only([reqwest::Certificate::from_der(made.cert.der()).unwrap()]);
    let request = client.build().unwrap().post(format!("{}/v1/classify", server.url)).bearer_auth("sesame");
    assert!(
        request.json(&json!({"documents": [INVOICE]})).send().await.unwrap().text().await.unwrap().contains("injected")
    );
    assert!(reqwest::get(server.url.replace("https", "http")).await.is_err());

    let open = server.lines[0]["message"].as_str().unwrap().strip_prefix("metrics on ").unwrap();
    assert!(reqwest::get(format!("{open}/metrics")).await.unwrap().text().await.unwrap().contains("edic_ready 1"));
    assert_eq!(status(open, "sesame").await, 404);
    assert!(refusal(&[&cert, &cert.replace("--tls-cert", "--tls-key")]).contains("--tls-key"));
}

#[test]
fn will_not_start_open_to_all_by_accident() {
    assert!(refusal(&["--listen=0.0.0.0:0"]).contains("beyond loopback"));
    assert!(refusal(&["--api-key="]).contains("empty key"));
}
