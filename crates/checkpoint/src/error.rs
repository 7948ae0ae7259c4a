use std::path::{Path, PathBuf};

/// Each message names the cause and, where there is one, the remedy.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}: {cause}", path.display())]
    Io {
        path: PathBuf,
        cause: std::io::Error,
    },
    /// The file's bytes are not those that were published.
    #[error("{} is damaged: {problem}. {}", path.display(), download_again(path))]
    Damaged { path: PathBuf, problem: String },
    /// The file is missing, is of another kind, or holds something that cannot be run.
    #[error("{}: {problem}", path.display())]
    Refused { path: PathBuf, problem: String },
    #[error("cannot fetch {model}: {problem}")]
    Download { model: String, problem: String },
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    pub(crate) fn io(path: &Path) -> impl Fn(std::io::Error) -> Self {
        move |cause| Self::Io {
            path: path.to_owned(),
            cause,
        }
    }

    pub fn damaged(path: &Path, problem: impl Into<String>) -> Self {
        Self::Damaged {
            path: path.to_owned(),
            problem: problem.into(),
        }
    }

    pub(crate) fn download(model: &str, problem: impl Into<String>) -> Self {
        Self::Download {
            model: model.to_owned(),
            problem: problem.into(),
        }
    }

    pub(crate) fn refused(path: &Path, problem: impl Into<String>) -> Self {
        Self::Refused {
            path: path.to_owned(),
            problem: problem.into(),
        }
    }
}

/// A hub's cache keeps the bytes behind a link, and would link to the same ones again.
pub(crate) fn download_again(path: &Path) -> String {
    let is_blob = |blob: &PathBuf| blob.parent().is_some_and(|up| up.ends_with("blobs"));
    match path.canonicalize().ok().filter(is_blob) {
        Some(blob) => format!("Delete {}, and download it again", blob.display()),
        None => "Download it again".into(),
    }
}
