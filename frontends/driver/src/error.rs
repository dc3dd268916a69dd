//! Why a request failed.

/// Each has a message that names the cause and the fix.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The settings contradict each other.
    #[error("{0}")]
    Settings(String),
    /// The value of an ONNX model's `input` decides a shape, and the request lacks it.
    #[error("{message}")]
    NeedsValue { input: String, message: String },
    /// The graph cannot be read, or its sizes or weights do not fit it.
    #[error(transparent)]
    Source(Box<dyn std::error::Error + Send + Sync>),
    /// The graph's text is wrong at a place that can be shown.
    #[error(transparent)]
    Text(Box<crate::source::SourceError>),
    /// The inputs do not fit the graph, or the precision plan cannot be found or saved.
    #[error("{0}")]
    Preparing(String),
    #[error(transparent)]
    Compiling(#[from] opweld::Error),
}

impl Error {
    pub(crate) fn of_source(error: anyhow::Error) -> Self {
        let message = format!("{error:#}");
        if let Some(opweld_onnx::Error::NeedsValue { input, .. }) = error.downcast_ref() {
            return Self::NeedsValue { input: input.clone(), message };
        }
        match error.downcast() {
            Ok(text) => Self::Text(Box::new(text)),
            Err(error) => Self::Source(error.into()),
        }
    }

    pub(crate) fn of_preparing(error: anyhow::Error) -> Self {
        Self::Preparing(format!("{error:#}"))
    }
}
