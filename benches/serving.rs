//! The server on the demo model: its memory over 200 jobs, and how long a status request takes among 50 clients.

#[path = "../tests/common/served.rs"]
#[expect(dead_code, reason = "the tests use the rest")]
mod served;

use serde_json::json;
use served::Served;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

const JOBS: u32 = 200;
const CLIENTS: usize = 50;
/// OpenAI's SDK polls once a second.
const POLL_PERIOD: Duration = Duration::from_millis(100);
const POLLS: usize = 100;

fn main() {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_h3run"));
    command.args(["serve", "--demo", "--device", "cpu", "--listen", "127.0.0.1:0"]);
    let server = Served::start(command.current_dir(&folder).stderr(Stdio::null()));

    for job in 1..=JOBS {
        server.download(&server.create(json!({ "prompt": format!("Fox {job}."), "short_edge": 32, "num_frames": 22 })));
        if job.is_multiple_of(25) {
            let [resident_kib, threads] = ["VmRSS", "Threads"].map(|name| server.figure("status", name));
            println!("after {job} jobs: {resident_kib} KiB resident, {threads} threads");
        }
    }

    let id = server.create(json!({ "prompt": "A fox.", "short_edge": 128, "passes": 400 }));
    let passes_now =
        || server.wait_for(&id, |video| video["passes_done"].as_u64() > Some(0))["passes_done"].as_f64().unwrap();
    let (passes_before, began, path) = (passes_now(), Instant::now(), format!("/v1/videos/{id}"));
    let poll = |_| {
        std::thread::sleep(POLL_PERIOD);
        let began = Instant::now();
        server.get(&path).ok();
        began.elapsed()
    };
    let mut times: Vec<Duration> = std::thread::scope(|scope| {
        let clients = Vec::from_iter((0..CLIENTS).map(|_| scope.spawn(|| Vec::from_iter((0..POLLS).map(poll)))));
        clients.into_iter().flat_map(|client| client.join().unwrap()).collect()
    });
    let pass = began.elapsed().div_f64(passes_now() - passes_before);
    times.sort();
    println!("a pass takes {pass:.0?} while {CLIENTS} clients poll");
    for (name, percent) in [("median", 50), ("99th percentile", 99)] {
        let time = times[times.len() * percent / 100];
        println!("a status request, {name}: {time:.1?}, which is {:.3} of a pass", time.div_duration_f64(pass));
    }
}
