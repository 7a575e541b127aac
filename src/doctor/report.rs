//! What each check found, and the exit status that follows from them all.

use crate::error::{Error, ErrorKind, Result};
use serde::Serialize;
use serde_json::{Value, json};
use std::fmt::Display;

/// What every comparison with the CPU says when it fails.
pub const DISTRUST: &str = "Videos from this GPU cannot be trusted. Report this as a bug, with all of this output.";

/// What a check found. Its `Display` is the text under the check's title.
pub trait Findings: Display + Serialize {
    /// What is wrong, if anything.
    fn problem(&self) -> Option<Error> {
        None
    }

    /// What the user should know, though it fails no check.
    fn warning(&self) -> Option<String> {
        None
    }

    /// Whether it could not look at everything, so that "ok" would mislead.
    fn is_partial(&self) -> bool {
        false
    }
}

pub enum Outcome<T> {
    Found(T),
    Skipped(String),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Status {
    Ok,
    Partial,
    Skipped,
    Failed,
}

/// One check's part of the report.
pub struct Section {
    pub name: &'static str,
    pub status: Status,
    pub text: String,
    pub warning: Option<String>,
    pub json: Value,
    problem: Option<Error>,
}

/// Collects the sections, and passes each one on as soon as it is there.
pub struct Sections<'a> {
    pub all: Vec<Section>,
    pub on_added: &'a mut dyn FnMut(&Section) -> Result,
}

impl Status {
    /// The status as released JSON spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Partial => "partial",
            Self::Skipped => "skipped",
            Self::Failed => "failed",
        }
    }
}

impl<T> Outcome<T> {
    /// Counts a check that does not fit as skipped, since that says nothing about the GPU. The `memory` check is the
    /// one that fails.
    pub fn unless_too_large(found: Result<T>) -> Result<Self> {
        match found {
            Err(error) if error.kind() == ErrorKind::DoesNotFit => Ok(Self::Skipped(error.to_string())),
            other => other.map(Self::Found),
        }
    }
}

impl Sections<'_> {
    pub fn add<T: Findings>(&mut self, name: &'static str, outcome: Result<Outcome<T>>) -> Result<Option<T>> {
        let (mut json, text, problem, found) = match outcome {
            Ok(Outcome::Found(found)) => (json!(found), found.to_string(), found.problem(), Some(found)),
            Ok(Outcome::Skipped(reason)) => (json!({ "reason": reason }), reason, None, None),
            Err(error) => (json!({}), error.to_string(), Some(error), None),
        };
        let status = match (&problem, &found) {
            (Some(_), _) => Status::Failed,
            (None, Some(found)) if found.is_partial() => Status::Partial,
            (None, Some(_)) => Status::Ok,
            (None, None) => Status::Skipped,
        };
        let warning = found.as_ref().and_then(T::warning);
        json["status"] = status.name().into();
        if let Some(problem) = &problem {
            json["reason"] = problem.to_string().into();
        }
        if let Some(warning) = &warning {
            json["warning"] = warning.as_str().into();
        }
        let section = Section { name, status, text, warning, json, problem };
        (self.on_added)(&section)?;
        self.all.push(section);
        Ok(found)
    }

    pub fn has_failed(&self, name: &str) -> bool {
        self.all.iter().any(|section| section.name == name && section.status == Status::Failed)
    }
}

/// The doctor's result. A bad file of the user's is bad input, and any other problem is a failure.
pub fn verdict(sections: &[Section]) -> Result {
    let kinds = Vec::from_iter(sections.iter().filter_map(|section| section.problem.as_ref().map(Error::kind)));
    if kinds.is_empty() {
        return Ok(());
    }
    let kind = if kinds.contains(&ErrorKind::BadInput) { ErrorKind::BadInput } else { ErrorKind::Failed };
    Err(Error::new(kind, format!("these checks failed: {}", names_with(sections, Status::Failed))))
}

/// The names of the checks with this status, in alphabetical order and with commas between them.
pub fn names_with(sections: &[Section], status: Status) -> String {
    let mut names =
        Vec::from_iter(sections.iter().filter(|section| section.status == status).map(|section| section.name));
    names.sort();
    names.join(", ")
}
