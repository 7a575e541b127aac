//! What the checks found, as text or as JSON, and the exit status that follows from it.

use crate::cli::print;
use crate::error::{Error, ErrorKind, Result};
use clap::ValueEnum;
use serde::Serialize;
use serde_json::{Map, Value, json};
use std::fmt::Display;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Format {
    Text,
    Json,
}

/// What a check found. It is shown as it is, and has no line of its own for a title.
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

pub struct Report {
    format: Format,
    sections: Map<String, Value>,
    problems: Vec<Error>,
}

impl<T> Outcome<T> {
    /// A comparison that has no room to run says nothing about the GPU. The `memory` check is the one that fails.
    pub fn unless_too_large(found: Result<T>) -> Result<Self> {
        match found {
            Err(error) if error.kind() == ErrorKind::DoesNotFit => Ok(Self::Skipped(error.to_string())),
            other => other.map(Self::Found),
        }
    }
}

impl Report {
    pub fn new(format: Format) -> Self {
        Self { format, sections: Map::new(), problems: Vec::new() }
    }

    /// Text is printed at once, so that what was found survives a later check that hangs.
    pub fn add<T: Findings>(&mut self, name: &str, outcome: Result<Outcome<T>>) -> Result<Option<T>> {
        let (mut section, mut body, problem, found) = match outcome {
            Ok(Outcome::Found(found)) => (json!(found), found.to_string(), found.problem(), Some(found)),
            Ok(Outcome::Skipped(reason)) => (json!({ "reason": reason }), reason, None, None),
            Err(error) => (json!({}), error.to_string(), Some(error), None),
        };
        let status = match (&problem, &found) {
            (Some(_), _) => "failed",
            (None, Some(found)) if found.is_partial() => "partial",
            (None, Some(_)) => "ok",
            (None, None) => "skipped",
        };
        section["status"] = status.into();
        if let Some(problem) = problem {
            section["reason"] = problem.to_string().into();
            self.problems.push(problem);
        }
        if let Some(warning) = found.as_ref().and_then(T::warning) {
            body += &format!("warning: {warning}\n");
            section["warning"] = warning.into();
        }
        self.sections.insert(name.into(), section);
        if self.format == Format::Text {
            let lines = body.lines().map(|line| format!("  {line}").trim_end().to_owned() + "\n");
            print(format_args!("{name}: {status}\n{}", String::from_iter(lines)))?;
        }
        Ok(found)
    }

    pub fn has_failed(&self, name: &str) -> bool {
        self.sections.get(name).is_some_and(|section| section["status"] == "failed")
    }

    pub fn finish(mut self) -> Result {
        let named = |status: &str| {
            let names = self.sections.iter().filter(|(_, section)| section["status"] == status);
            Vec::from_iter(names.map(|(name, _)| name.as_str())).join(", ")
        };
        let (skipped, failed) = (named("skipped"), named("failed"));
        let has_warning = self.sections.values().any(|section| section.get("warning").is_some());
        if self.format == Format::Json {
            self.sections.extend([("version".into(), 1.into()), ("ok".into(), failed.is_empty().into())]);
            print(format_args!("{:#}", Value::Object(self.sections)))?;
        } else if failed.is_empty() {
            print(conclusion(&skipped, has_warning))?;
        }
        let summary = format!("these checks failed: {failed}");
        match &self.problems[..] {
            [] => Ok(()),
            all if all.iter().any(|problem| problem.kind() == ErrorKind::BadInput) => Err(Error::bad_input(summary)),
            _ => Err(Error::failed(summary)),
        }
    }
}

/// The last line, when no check has failed.
fn conclusion(skipped: &str, has_warning: bool) -> String {
    let verdict = match (has_warning, skipped) {
        (true, _) => "No check failed, but see the warning above.",
        (false, "") => "All is well.",
        (false, _) => "No check failed.",
    };
    if skipped.is_empty() { verdict.into() } else { format!("{verdict} These were skipped: {skipped}.") }
}
