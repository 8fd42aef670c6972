//! Logs, metrics and traces. None of them ever holds a document, a query or a key.

pub mod logs;
pub mod metrics;
pub mod requests;
