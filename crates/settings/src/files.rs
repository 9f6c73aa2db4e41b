//! Writing settings and keys so that a crash leaves each file old or new.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

/// One line that names the file and the cause.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct FileError {
    /// The line.
    pub message: String,
    /// What the operating system has said, if the failure is its own.
    pub cause: Option<io::Error>,
}

impl FileError {
    /// For `map_err`.
    pub fn of(action: &str, path: impl Into<PathBuf>) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self {
            message: format!("cannot {action} {}: {cause}", path.into().display()),
            cause: Some(cause),
        }
    }
}

/// A file that takes its name only once it is whole, and that only its owner can read.
pub struct Draft {
    /// Where its contents go.
    pub file: File,
    draft_path: PathBuf,
    path: PathBuf,
}

impl Draft {
    /// An empty one.
    pub fn new(path: &Path) -> Result<Self, FileError> {
        let draft_path = path.with_added_extension(format!("{:08x}.part", rand::random::<u32>()));
        let file = File::options().write(true).create_new(true).mode(0o600).open(&draft_path);
        Ok(Self {
            file: file.map_err(FileError::of("write", path))?,
            draft_path,
            path: path.into(),
        })
    }

    /// One that holds `text`.
    pub fn with_text(path: &Path, text: &str) -> Result<Self, FileError> {
        let mut draft = Self::new(path)?;
        draft.file.write_all(text.as_bytes()).map_err(FileError::of("write", path))?;
        Ok(draft)
    }

    /// Syncs it, and gives it its name.
    pub fn publish(self) -> Result<(), FileError> {
        let published =
            self.file.sync_all().and_then(|()| fs::rename(&self.draft_path, &self.path));
        published.map_err(FileError::of("write", &self.path))?;
        sync_parent(&self.path)
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.draft_path);
    }
}

/// Replaces a file with `text`.
pub fn write(path: &Path, text: &str) -> Result<(), FileError> {
    Draft::with_text(path, text)?.publish()
}

/// Makes the name `path` durable.
pub fn sync_parent(path: &Path) -> Result<(), FileError> {
    let parent = path.parent().filter(|it| !it.as_os_str().is_empty()).unwrap_or(".".as_ref());
    File::open(parent).and_then(|open| open.sync_all()).map_err(FileError::of("sync", parent))
}

/// Fails if there is a directory with anything in it.
pub fn check_vacant(path: &Path) -> Result<(), FileError> {
    match fs::read_dir(path).is_ok_and(|mut files| files.next().is_some()) {
        true => Err(FileError { message: format!("{} is not empty", path.display()), cause: None }),
        false => Ok(()),
    }
}

/// Makes a directory, and any above it.
pub fn create_directories(path: &Path) -> Result<(), FileError> {
    let is_missing = |it: &&Path| !it.as_os_str().is_empty() && !it.exists();
    let above = Vec::from_iter(path.ancestors().skip(1).take_while(is_missing));
    fs::create_dir_all(path).map_err(FileError::of("create", path))?;
    above.into_iter().chain([path]).try_for_each(sync_parent)
}

/// Makes a directory that only its owner can enter, and returns whether it is new.
pub fn ensure_directory(path: &Path) -> Result<bool, FileError> {
    match fs::DirBuilder::new().mode(0o700).create(path) {
        Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => Ok(false),
        created => {
            created.map_err(FileError::of("create", path)).and(sync_parent(path)).map(|()| true)
        }
    }
}
