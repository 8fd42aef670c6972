//! Why the guard gave no answer.

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The request is wrong, or is past a limit.
    #[error("{0}")]
    Invalid(String),
    /// The request needs a model that the server does not have.
    #[error("{feature} needs {needs}")]
    Unsupported { feature: &'static str, needs: &'static str },
    #[error("the responder failed: {0}")]
    Responder(#[from] crate::chat::Failure),
    #[error("what the model wrote does not parse")]
    Trace,
    #[error("bundle {origin}: {cause}")]
    Bundle { origin: String, cause: String },
    #[error("the tagger's scores are not numbers")]
    NotFinite,
    #[error(transparent)]
    Model(#[from] edic_model::Error),
    #[error(transparent)]
    Engine(#[from] edic_engine::Error),
    #[error(transparent)]
    Tensor(#[from] candle_core::Error),
    /// A panic's own message can quote the text.
    #[error("the work on the text failed")]
    Task,
}
