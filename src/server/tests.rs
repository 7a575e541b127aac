//! The one check of the server that needs the counting allocator. The rest are in `tests/`.

use super::{Console, Server, ServerOptions};
use crate::engine::Control;
use crate::request::settings::{Settings, keys_of, parse};
use crate::testing::allocations::{COUNT, IS_COUNTING, own_hot_threads};
use crate::weights::tiny;
use clap::{Args, Command, FromArgMatches};
use serde_json::{Value, json};
use std::sync::atomic::Ordering::SeqCst;

#[test]
fn a_job_that_is_polled_allocates_nothing_for_each_pass() {
    let (folder, _threads) = (tempfile::tempdir().unwrap(), own_hot_threads());
    tiny::write(&folder.path().join("model"), &tiny::model()).unwrap();
    let words = format!(
        "--model-path={}/model --device=cpu --short-edge=32 --num-frames=22 --prompt-cache=0",
        folder.path().display()
    );
    let settings =
        parse::from_words(&Vec::from_iter(words.split(' ').map(String::from)), &keys_of::<Settings>()).unwrap();
    let matches = ServerOptions::augment_args(Command::new("")).get_matches_from(["", "--listen=127.0.0.1:0"]);
    let server = Server::open(ServerOptions::from_arg_matches(&matches).unwrap(), folder.path()).unwrap();
    let (control, url) = (Control::default(), format!("{}v1/videos", server.link()));
    let (defaults, stop) = (server.check(&settings, control.clone()).unwrap(), control.stop.clone());
    let serving =
        std::thread::spawn(move || server.run(defaults, Console { words: |_| Vec::new(), log: |_| () }, &control));

    let agent = ureq::Agent::from(ureq::Agent::config_builder().proxy(None).build());
    let read = |mut body: ureq::Body| serde_json::from_reader::<_, Value>(body.as_reader()).unwrap();
    let allocations_with = |passes: u32| {
        let (before, body) = (COUNT.load(SeqCst), json!({ "prompt": "fox", "passes": passes }).to_string());
        let mut video = read(agent.post(&url).content_type("application/json").send(body).unwrap().into_body());
        while video["completed_at"].is_null() {
            video = read(agent.get(format!("{url}/{}", video["id"].as_str().unwrap())).call().unwrap().into_body());
        }
        assert_eq!(video["status"], "completed", "{video}");
        COUNT.load(SeqCst) - before
    };
    // The hot threads allocate as they start, which every program makes them do. The first job also makes the arena.
    IS_COUNTING.store(true, SeqCst);
    let [first, long, short] = [42, 42, 2].map(allocations_with);
    IS_COUNTING.store(false, SeqCst);
    stop.store(true, SeqCst);
    serving.join().unwrap().unwrap();
    assert!(first > 0 && long <= short, "{first} {long} {short}");
}
