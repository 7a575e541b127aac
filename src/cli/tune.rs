//! `h3run tune`: times the request's int8 matmuls again, and prints the table.

use super::gather::submission;
use super::signals::Signals;
use super::terminal::print;
use crate::engine::{self, Engine};
use crate::error::Result;
use crate::request::settings::Settings;
use crate::runtime::cuda::{Outcome, Timed};
use crate::weights::Purpose;

pub fn tune(typed: Settings) -> Result {
    let (submission, _stdin_copy) = submission(typed)?;
    let mut all = Vec::new();
    for part in Engine::default().resolve(submission, Purpose::Plan, Signals::handle()?.control())?.parts() {
        all.extend(engine::tune(part)?);
    }
    if all.is_empty() {
        return print("This request has no int8 matmuls, so there is nothing to tune.");
    }
    let methods = String::from_iter(all[0].outcomes.iter().map(|(method, _)| format!("{:>12}", method.to_string())));
    print(format_args!("{:<30}{:>6}{methods}  chosen", "TOPS for outputs x inputs", "rows"))?;
    all.iter().try_for_each(|timed| print(row(timed)))
}

fn row(timed @ Timed { shape, rows, outcomes }: &Timed) -> String {
    let operations = 2.0 * f64::from(*rows) * f64::from(shape.outputs) * f64::from(shape.inputs);
    let cells = String::from_iter(outcomes.iter().map(|(_, outcome)| match outcome {
        Outcome::Seconds(seconds) => format!("{:>12.1}", operations / seconds / 1e12),
        Outcome::OtherBytes => format!("{:>12}", "differs"),
        Outcome::NotOffered => format!("{:>12}", "-"),
    }));
    format!("{:<30}{rows:>6}{cells}  {}", shape.to_string(), timed.fastest())
}
