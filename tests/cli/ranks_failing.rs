//! Ranks that differ, never come, die or stall.

use super::machine::has_simulator;
use super::ranks::{finish, free_port, request, spawn};
use super::tensors::Dice;
use super::{Run, Sandbox};
use std::fs::File;
use std::process::{Child, Command};
use std::time::{Duration, SystemTime};

fn long(words: &str) -> String {
    request(&format!("--passes 40 --no-decode --save-latents out/latents {words}"))
}

fn signal(child: &Child, signal: &str) {
    assert!(
        Command::new("sh").args(["-c", "kill -$0 $1", signal, &child.id().to_string()]).status().unwrap().success()
    );
}

impl Sandbox {
    /// Returns once the leader has saved a pass, or has ended.
    fn start_pair_and_save(&self, words: &str) -> [Child; 2] {
        let saved = || Vec::from_iter(self.states().iter().map(|state| std::fs::read(self.path(state)).ok()));
        let (before, mut children) = (saved(), self.start_pair([words; 2]));
        while saved() == before && children[0].try_wait().unwrap().is_none() {
            std::thread::sleep(Duration::from_millis(1));
        }
        children
    }
}

/// The simulator's NCCL is 2.28.9.
#[test]
fn cuda_the_doctor_warns_of_a_link_that_is_set_up_badly() {
    let Some(sandbox) = has_simulator().then(Sandbox::empty) else { return };
    let (words, port) = ("doctor --skip context,disk,kernels,pipeline,rows,speed", free_port());
    let follower = spawn(sandbox.rank(words, 1, port).env_remove("NCCL_CUMEM_ENABLE"));
    let mut bound = Command::new("taskset");
    bound.args(["--cpu-list", &rustix::thread::sched_getcpu().to_string()]).arg(super::paths::h3run());
    let mut leader = sandbox.confined(bound, &format!("{words} --num-gpus 2 --rank 0 --leader 127.0.0.1:{port}"));
    let leader = Run::of(leader.env("NCCL_CUMEM_ENABLE", "0").env("OMPI_COMM_WORLD_SIZE", "2")).succeeds().stdout;
    let follower = finish(follower).succeeds().stdout;
    for warning in ["NCCL_CUMEM_ENABLE=0 makes NCCL connect every ring", "give mpirun --bind-to none"] {
        assert!(leader.contains(warning) && !follower.contains(warning), "{leader}{follower}");
    }
    let is_arm = cfg!(target_arch = "aarch64") || leader.contains("sm_121");
    assert_eq!(leader.contains("NCCL is 2.28.9, which can hang on Arm, and 2.29.3 mends that"), is_arm, "{leader}");
}

#[test]
fn cuda_ranks_that_differ_are_told_in_what() {
    let Some(sandbox) = has_simulator().then(Sandbox::new) else { return };
    assert!(
        Command::new("cp").arg("-r").args(["model", "copy"].map(|name| sandbox.path(name))).status().unwrap().success()
    );
    let differ = |words: &str, part: &str| {
        for run in sandbox.start_pair([&request(""), &request(words)]).map(finish) {
            run.fails(2, &[&format!("rank 1 differs from rank 0 in its {part};")]);
        }
        assert_eq!(sandbox.list("outputs"), [""; 0]);
    };
    differ("--seed 1", "request (seed)");
    differ("--prompt wolf", "request (prompt)");
    differ("--sampler renoise", "request (schedule)");
    differ("--attention 8bit", "request (arithmetic)");

    // Past 32 MiB, a file is no longer hashed whole.
    let [shard, copy] = ["model", "copy"].map(|folder| format!("{folder}/transformer/shard-1.safetensors"));
    for file in [&shard, &copy].map(|file| File::options().write(true).open(sandbox.path(file)).unwrap()) {
        file.set_len(40 << 20).unwrap();
    }
    File::open(sandbox.path(&copy)).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
    let words = ["model", "copy"]
        .map(|model| request(&format!("--model-path {model} --passes 1 --no-decode --save-latents l")));
    _ = sandbox.start_pair([&words[0], &words[1]]).map(finish).map(Run::succeeds);
    let mut bytes = sandbox.read(&copy);
    let first_weight = 8 + u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize;
    bytes[first_weight] ^= 1;
    sandbox.write(&copy, bytes);
    differ("--model-path copy", "weights (--transformer)");

    let port = free_port();
    let leader = spawn(&mut sandbox.rank(&request(""), 0, port));
    let follower = spawn(sandbox.rank(&request(""), 1, port).env("CUDASIM_CUBLASLT_VERSION", "130200"));
    [leader, follower].map(finish).iter().for_each(|run| run.fails(2, &["in its version of cuBLASLt;"]));
}

#[test]
fn cuda_a_rank_that_never_comes_is_named() {
    let Some(sandbox) = has_simulator().then(Sandbox::new) else { return };
    for rank in [0, 1] {
        let run = Run::of(&mut sandbox.rank(&request("--rank-timeout 1"), rank, free_port()));
        run.fails(1, &[&format!("rank {} did not come within 1 s", 1 - rank), "--rank-timeout"]);
    }
}

#[test]
fn cuda_ctrl_c_or_a_stall_on_either_rank_ends_both_with_the_state_kept() {
    let Some(sandbox) = has_simulator().then(Sandbox::new) else { return };
    for victim in [0, 1] {
        let children = sandbox.start_pair_and_save(&long(""));
        signal(&children[victim], "INT");
        let runs = children.map(finish);
        runs[victim].fails(130, &["interrupted"]);
        runs[1 - victim].fails(1, &[&format!("rank {victim} has ended")]);
        assert!(runs[0].stderr.contains("state is kept in out/h3run-"), "{runs:?}");

        let mut children = Vec::from(sandbox.start_pair_and_save(&long("--rank-timeout 15")));
        let stalled = children.remove(victim);
        signal(&stalled, "STOP");
        finish(children.remove(0)).fails(1, &[&format!("rank {victim} has not answered for 15 s")]);
        signal(&stalled, "CONT");
        assert_eq!((finish(stalled).status, sandbox.states().len()), (Some(1), 1));
    }
}

#[test]
fn cuda_ranks_that_are_killed_ten_times_end_as_an_unbroken_run() {
    let Some(sandbox) = has_simulator().then(Sandbox::new) else { return };
    let (words, mut dice) =
        (request("--passes 24 --num-frames 39 --output out/clip.mp4 --sampler res_multistep"), Dice(5));
    sandbox.run(&format!("{words} --output whole.mp4")).succeeds();
    for round in 0..10 {
        let (victim, mut children) = (dice.below(2), sandbox.start_pair_and_save(&words));
        std::thread::sleep(Duration::from_millis(dice.below(200) as u64));
        children[victim].kill().unwrap();
        let runs = children.map(finish);
        runs[1 - victim].fails(1, &[&format!("rank {victim} has ended")]);
        assert_eq!(runs[0].stderr.contains("Resuming after pass"), round > 0);
        // One machine alone goes on from the state of two, and two from its state.
        if round == 5 {
            sandbox.stop(&words, "INT").says(&["Resuming after pass"]);
        }
    }
    _ = sandbox.pair(&words).map(Run::succeeds);
    assert!(sandbox.read("out/clip.mp4") == sandbox.read("whole.mp4") && sandbox.list("out") == ["clip.mp4"]);
}

#[test]
fn cuda_with_keep_going_the_ranks_join_again_after_a_failed_take() {
    let Some(sandbox) = has_simulator().then(Sandbox::new) else { return };
    sandbox.write("batch.jsonl", [1, 2, 3].map(|seed| format!("{{\"seed\": {seed}}}\n")).concat());
    let words = request("--batch batch.jsonl --keep-going --passes 3 --output out/{seed}.mp4 --dump dumps/{seed}");
    let children = sandbox.start_pair_and_save(&words);
    // A folder that has taken the second dump's name makes that take fail on the leader alone.
    std::fs::create_dir_all(sandbox.path("dumps/2/taken")).unwrap();
    let [leader, _] = children.map(finish);
    assert!(leader.status != Some(0) && leader.stderr.contains("(skipped)"), "{leader:?}");
    assert!(sandbox.path("out/1.mp4").is_file() && sandbox.path("out/3.mp4").is_file(), "{leader:?}");

    std::fs::remove_dir_all(sandbox.path("dumps/2")).unwrap();
    let [leader, _] = sandbox.pair(&words).map(Run::succeeds);
    assert!(
        sandbox.path("out/2.mp4").is_file() && leader.stderr.matches("an earlier run of this batch made").count() == 2
    );
}
