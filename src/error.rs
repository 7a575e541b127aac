//! The ways in which a run can end badly, each with its exit status.

use std::fmt::{self, Display};
use std::path::Path;
use std::sync::Arc;

pub type Result<T = (), E = Error> = std::result::Result<T, E>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// A bad request or a bad file.
    BadInput,
    DoesNotFit,
    Interrupted,
    Failed,
}

/// Reads as `place: problem: source; remedy`. The parts are kept apart, so that no caller has to search the text.
#[derive(Clone, Debug)]
pub struct Error(Box<Parts>);

#[derive(Clone, Debug)]
struct Parts {
    kind: ErrorKind,
    /// The flags, files and lines at fault, outermost first.
    places: Vec<String>,
    problem: String,
    source: Option<Arc<dyn std::error::Error + Send + Sync>>,
    remedy: Option<String>,
}

impl Error {
    pub fn new(kind: ErrorKind, problem: impl Display) -> Self {
        Self(Box::new(Parts { kind, places: Vec::new(), problem: problem.to_string(), source: None, remedy: None }))
    }

    pub fn bad_input(problem: impl Display) -> Self {
        Self::new(ErrorKind::BadInput, problem)
    }

    pub fn bad_file(path: &Path, problem: impl Display) -> Self {
        Self::bad_input(problem).at(path.display())
    }

    pub fn unreadable(path: &Path, cause: std::io::Error) -> Self {
        Self::bad_file(path, "it cannot be read").caused_by(cause).remedy("check the path and permissions")
    }

    pub fn does_not_fit(problem: impl Display) -> Self {
        Self::new(ErrorKind::DoesNotFit, problem)
    }

    pub fn failed(problem: impl Display) -> Self {
        Self::new(ErrorKind::Failed, problem)
    }

    /// A thread could not be started, for lack of memory for its stack or under a limit on processes.
    pub fn no_thread(cause: impl std::error::Error + Send + Sync + 'static) -> Self {
        let error = Self::does_not_fit("the system has no memory or no room for another thread").caused_by(cause);
        error.remedy("raise the limit (see `ulimit -a`), or close other programs")
    }

    /// The error for a result or a step that reaches code which has no use for it.
    pub fn unexpected(result: impl fmt::Debug) -> Self {
        Self::failed(format!("{result:?} has nowhere to go, which is a bug"))
    }

    /// One error that lists those of several lines. It has the kind of the first.
    pub fn all(errors: impl IntoIterator<Item = Self>) -> Self {
        match <[Self; 1]>::try_from(Vec::from_iter(errors)) {
            Ok([only]) => only,
            Err(errors) => {
                let list = String::from_iter(
                    errors.iter().map(|error| format!("\n  {}", error.to_string().replace('\n', " "))),
                );
                Self::new(
                    errors.first().map_or(ErrorKind::BadInput, Self::kind),
                    format!("{} lines are bad:{list}", errors.len()),
                )
            }
        }
    }

    pub fn interrupted() -> Self {
        Self::new(ErrorKind::Interrupted, "interrupted")
    }

    /// Names the flag, file or line at fault, in front of any that is already named. An interruption has no place.
    pub fn at(mut self, place: impl Display) -> Self {
        if self.kind() != ErrorKind::Interrupted {
            self.0.places.insert(0, place.to_string());
        }
        self
    }

    /// Names the line of a batch or a film that is at fault, if there is such a line.
    pub fn on_line(self, line: &Option<String>) -> Self {
        if let Some(line) = line { self.at(line) } else { self }
    }

    pub fn caused_by(mut self, source: impl std::error::Error + Send + Sync + 'static) -> Self {
        self.0.source = Some(Arc::new(source));
        self
    }

    /// Says what the user can do about it.
    pub fn remedy(mut self, remedy: impl Display) -> Self {
        self.0.remedy = Some(remedy.to_string());
        self
    }

    /// The same, unless it already has a remedy or needs none.
    pub fn or_remedy(self, remedy: impl Display) -> Self {
        if self.0.remedy.is_some() || self.kind() == ErrorKind::Interrupted { self } else { self.remedy(remedy) }
    }

    /// For a caller that deals with the problem itself, and only reports it.
    pub fn without_remedy(mut self) -> Self {
        self.0.remedy = None;
        self
    }

    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The outermost flag, file or line that the error names.
    pub fn place(&self) -> Option<&str> {
        self.0.places.first().map(String::as_str)
    }
}

impl ErrorKind {
    pub fn exit_status(self) -> u8 {
        match self {
            Self::Failed => 1,
            Self::BadInput => 2,
            Self::DoesNotFit => 3,
            Self::Interrupted => 130,
        }
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Parts { places, problem, source, remedy, .. } = &*self.0;
        for place in places {
            write!(f, "{place}: ")?;
        }
        f.write_str(problem)?;
        if let Some(source) = source {
            write!(f, ": {source}")?;
        }
        if let Some(remedy) = remedy {
            write!(f, "; {remedy}")?;
        }
        Ok(())
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.0.source.as_deref().map(|source| source as _)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::error::Error as _;
    use std::io;

    #[test]
    fn an_error_reads_as_place_problem_source_and_remedy() {
        let error = Error::bad_file(Path::new("a;b"), "cannot read it").caused_by(io::Error::other("no; never"));
        let error = error.remedy("try again").at("line 2");
        assert_eq!(error.to_string(), "line 2: a;b: cannot read it: no; never; try again");
        assert!(error.source().unwrap().is::<io::Error>());
        assert_eq!(error.without_remedy().to_string(), "line 2: a;b: cannot read it: no; never");
        assert_eq!(Error::interrupted().at("line 2").to_string(), "interrupted");
    }
}
