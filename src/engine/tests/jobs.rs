//! One engine runs many jobs.

use crate::engine::{Control, Engine};
use crate::error::{ErrorKind, Result};
use crate::events::{Event, EventSink, JobEvent};
use crate::request::Submission;
use crate::request::like::Like;
use crate::request::settings::{Settings, keys_of, parse};
use crate::runtime::testing::gpu;
use crate::testing::allocations::{HEAP_BYTES, share_hot_threads};
use crate::weights::{Purpose, tiny};
use serde_json::{Value, json};
use std::fs;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Instant;

struct Studio {
    engine: Engine,
    device: &'static str,
    folder: tempfile::TempDir,
}

impl Studio {
    /// Makes a folder with the tiny model, and a copy whose DiT has a NaN.
    fn new(device: &'static str) -> Self {
        let studio = Self { engine: Engine::keeping_weights(), device, folder: tempfile::tempdir().unwrap() };
        for name in ["model", "damaged"] {
            tiny::write(&studio.folder.path().join(name), &tiny::model()).unwrap();
        }
        studio.spoil("damaged", 0xff);
        studio
    }

    /// Overwrites some weights in a block of the DiT.
    fn spoil(&self, model: &str, byte: u8) {
        let shard = self.folder.path().join(model).join("transformer/shard-1.safetensors");
        let mut bytes = fs::read(&shard).unwrap();
        let (header_bytes, header) = safetensors::SafeTensors::read_metadata(&bytes).unwrap();
        let matrices = header
            .tensors()
            .into_iter()
            .filter(|(name, _)| name.starts_with("transformer_blocks.") && name.contains(".ff."));
        let start = 8 + header_bytes + matrices.map(|(_, info)| info.data_offsets.0).min().unwrap();
        bytes[start..start + 64].fill(byte);
        fs::write(shard, bytes).unwrap();
    }

    /// Returns the latents, and how much the denoising stage read.
    fn run(&mut self, changes: Value, control: Control) -> Result<(Vec<u8>, u64)> {
        let path = |name: &str| self.folder.path().join(name);
        let mut fields = json!({
            "prompt": "A fox.", "width": 32, "height": 32, "num_frames": 22, "passes": 2, "device": self.device,
            "model_path": "model", "save_latents": path("latents"), "no_decode": true, "output": path("clip.mp4"),
            "report": path("report"), "fresh": true, "prompt_cache": 0,
        });
        fields.as_object_mut().unwrap().extend(changes.as_object().cloned().unwrap());
        fields["model_path"] = json!(path(fields["model_path"].as_str().unwrap()));
        let fields = Vec::from_iter(fields.as_object().cloned().unwrap());
        let submission =
            Submission::new(parse::from_fields(&fields, &keys_of::<Settings>())?, Like::default(), Vec::new())?;
        let resolved = self.engine.resolve(submission, Purpose::Run, control)?;
        let admitted = self.engine.admit(resolved)?;
        self.engine.run(admitted, Instant::now(), &mut |_| ())?;
        let report: Value = serde_json::from_slice(&fs::read(path("report")).unwrap()).unwrap();
        let denoise = report["stages"].as_array().unwrap().iter().find(|stage| stage["name"] == "denoise").unwrap();
        let latents = fs::read(path("latents")).unwrap();
        let values = safetensors::SafeTensors::deserialize(&latents).unwrap().tensor("latents").unwrap().data().into();
        Ok((values, denoise["read_bytes"].as_u64().unwrap()))
    }

    /// Starts a long job, which its own sink cancels once the passes have begun.
    fn cancel_one(&mut self) -> ErrorKind {
        let stop = Arc::new(AtomicBool::new(false));
        let own = stop.clone();
        let events = EventSink::new(move |event| {
            if matches!(event, Event::Job(JobEvent::StageAdvanced(now)) if now.passes > 0) {
                own.store(true, SeqCst);
            }
        });
        self.run(json!({ "passes": 500 }), Control { events, stop }).unwrap_err().kind()
    }
}

fn weights_stay_between_jobs(device: &'static str) {
    let (mut studio, _threads) = (Studio::new(device), share_hot_threads());
    // The arena of this job serves all the later ones.
    assert_eq!(studio.cancel_one(), ErrorKind::Interrupted);
    let (first, first_bytes) = studio.run(json!({}), Control::default()).unwrap();
    assert_eq!(studio.cancel_one(), ErrorKind::Interrupted);
    let (other, other_bytes) = studio.run(json!({ "seed": 1, "prompt": "A hen." }), Control::default()).unwrap();
    assert!(first_bytes > 0 && other_bytes == 0 && other != first);
    assert!(studio.run(json!({}), Control::default()).unwrap() == (first.clone(), 0));

    studio.spoil("model", 0x3c);
    let (changed, changed_bytes) = studio.run(json!({}), Control::default()).unwrap();
    studio.engine = Engine::default();
    assert!(changed_bytes > 0 && changed != first && changed == studio.run(json!({}), Control::default()).unwrap().0);
}

#[test]
fn weights_stay_between_jobs_until_their_files_change() {
    weights_stay_between_jobs("cpu");
}

#[test]
fn cuda_weights_stay_between_jobs_until_their_files_change() {
    if gpu().is_some() {
        weights_stay_between_jobs("cuda");
    }
}

/// Other tests would disturb the counts, so this one starts a process that runs it alone.
#[test]
fn a_hundred_jobs_leave_nothing_behind() {
    const IS_ALONE: &str = "H3RUN_TEST_IS_ALONE";
    if std::env::var_os(IS_ALONE).is_none() {
        let mut alone = Command::new(std::env::current_exe().unwrap());
        return assert!(alone.args(["a_hundred_jobs", "--nocapture"]).env(IS_ALONE, "1").status().unwrap().success());
    }
    let (mut studio, mut counts) = (Studio::new("cpu"), Vec::new());
    let expected = studio.run(json!({}), Control::default()).unwrap().0;
    for job in 1..=100 {
        let mut failure = |changes| studio.run(changes, Control::default()).unwrap_err().kind();
        match job % 10 {
            2 => assert_eq!(failure(json!({ "model_path": "damaged" })), ErrorKind::Failed),
            4 => assert_eq!(failure(json!({ "width": 33 })), ErrorKind::BadInput),
            6 => assert_eq!(studio.cancel_one(), ErrorKind::Interrupted),
            _ => assert!(studio.run(json!({ "no_decode": job % 10 != 8 }), Control::default()).unwrap().0 == expected),
        }
        if job % 10 == 0 {
            let [threads, files] =
                ["task", "fd"].map(|name| fs::read_dir(format!("/proc/self/{name}")).unwrap().count());
            counts.push([HEAP_BYTES.load(SeqCst), threads, files]);
        }
    }
    println!("heap bytes, threads and open files after each ten jobs: {counts:?}");
    // The watchdogs of the latest jobs may not have ended yet. A leaked arena would keep its threads for good.
    let ([first_bytes, first_threads, first_files], [bytes, threads, files]) = (counts[1], counts[9]);
    assert!(bytes < first_bytes + (1 << 20) && threads <= first_threads + 3 && files <= first_files + 3);
}
