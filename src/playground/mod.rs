//! The page at `/`, built into the program.

use axum::Router;
use axum::http::header;
use axum::routing::get;

/// It may load and call nothing but this server, and runs no script that is written into the page.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'";
const FILES: [(&str, &str, &str); 3] = [
    ("/", "text/html; charset=utf-8", include_str!("index.html")),
    ("/playground.css", "text/css; charset=utf-8", include_str!("playground.css")),
    ("/playground.js", "text/javascript; charset=utf-8", include_str!("playground.js")),
];

pub fn router() -> Router {
    FILES.into_iter().fold(Router::new(), |router, (path, kind, text)| {
        router.route(path, get(([(header::CONTENT_TYPE, kind), (header::CONTENT_SECURITY_POLICY, POLICY)], text)))
    })
}
