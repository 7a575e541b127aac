//! Runs on a machine that is short of memory, is shared with other runs, or has old CUDA libraries.

use super::{Run, SMALL, Sandbox, checks};
use serde_json::Value;
use std::io::Write;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

/// It runs for minutes, so it ends only when a test ends it.
const ENDLESS: &str = "--model-path model --prompt fox --device cpu --short-edge 256 --passes 400 --output out";
const TINY_ON_CUDA: &str =
    "--model-path model --prompt fox --device cuda --height 32 --width 32 --num-frames 22 --steps 3";

/// Ends its process, however the test ends.
struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

fn wait_until(what: &str, mut is_done: impl FnMut() -> bool) {
    let began = Instant::now();
    while !is_done() {
        assert!(began.elapsed() < Duration::from_secs(120), "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

impl Sandbox {
    /// A machine of 8 GiB, whose reserve is 1 GiB. The file is changed in place, since it is mounted.
    fn set_available_mib(&self, mib: u64) {
        let mut file = std::fs::File::options().write(true).create(true).truncate(false).open(self.path("meminfo"));
        let text = format!("MemTotal: 8388608 kB\nMemAvailable: {:>10} kB\n", mib << 10);
        file.as_mut().unwrap().write_all(text.as_bytes()).unwrap();
    }

    /// The command sees the sandbox's `meminfo`, `shm` and `cgroup` in place of the machine's.
    fn on_own_machine(&self, words: &str) -> Command {
        let mounts = "mount --bind meminfo /proc/meminfo && mount --bind shm /dev/shm && \
                      mount --bind cgroup /sys/fs/cgroup && exec \"$0\" \"$@\"";
        let mut unshare = Command::new("unshare");
        unshare.args(["--map-root-user", "--mount", "sh", "-c", mounts]).arg(crate::paths::h3run());
        self.confined(unshare, words)
    }

    fn with_own_machine(available_mib: u64) -> Option<Self> {
        let sandbox = Self::new();
        sandbox.set_available_mib(available_mib);
        ["shm", "cgroup"].iter().for_each(|folder| std::fs::create_dir(sandbox.path(folder)).unwrap());
        let works = sandbox.on_own_machine("--version").output().is_ok_and(|output| output.status.success());
        if !works {
            checks::skip("namespaces", "`unshare` cannot make a mount namespace here");
        }
        works.then_some(sandbox)
    }

    fn budget_mib(&self) -> u64 {
        let plan = Run::of(&mut self.on_own_machine(&format!("plan --model-path model {SMALL} --format json")));
        serde_json::from_str::<Value>(&plan.succeeds().stdout).unwrap()["budget_bytes"].as_u64().unwrap() >> 20
    }

    /// Runs with some of the simulator's settings, and without computing anything.
    pub fn simulated(&self, words: &str, variables: &[(&str, &str)]) -> Run {
        Run::of(self.command(words).env("CUDASIM_DRY", "1").envs(variables.iter().copied()))
    }
}

pub fn has_simulator() -> bool {
    let is_simulated = std::env::var_os("CUDASIM").is_some();
    if !is_simulated {
        checks::skip("simulator", "only the CUDA simulator can pretend this");
    }
    is_simulated
}

#[test]
fn low_memory_ends_a_run_with_its_state_kept_even_if_the_terminal_is_frozen() {
    for is_frozen in [false, true] {
        let Some(sandbox) = Sandbox::with_own_machine(6000) else { return };
        let (reader, mut terminal) = std::io::pipe().unwrap();
        let words = ENDLESS.replace("256", "64");
        let mut run = Running(sandbox.on_own_machine(&words).stderr(terminal.try_clone().unwrap()).spawn().unwrap());
        let has_state = || sandbox.list("out").iter().any(|name| name.ends_with(".resume"));
        wait_until("a pass is saved", has_state);
        if is_frozen {
            // Nobody reads the pipe, so this fills it, and the run's next line blocks.
            std::thread::spawn(move || terminal.write_all(&vec![b' '; 1 << 21]));
        } else {
            drop(terminal);
        }
        sandbox.set_available_mib(300);
        wait_until("the run ends", || run.0.try_wait().unwrap().is_some());
        assert!(run.0.wait().unwrap().code() == Some(3) && has_state());
        if !is_frozen {
            let said = std::io::read_to_string(reader).unwrap();
            assert!(said.contains("stopped before the machine could freeze") && said.contains("300.0 MiB"), "{said}");
        }
    }
}

#[test]
fn a_second_run_counts_the_claim_of_the_first() {
    let Some(sandbox) = Sandbox::with_own_machine(1024 + 600) else { return };
    assert_eq!(sandbox.budget_mib(), 600);
    let first = Running(sandbox.on_own_machine(ENDLESS).stderr(Stdio::null()).spawn().unwrap());
    wait_until("the first run has made its claim", || !sandbox.list("out").is_empty());
    let second = || Run::of(&mut sandbox.on_own_machine(&format!("--model-path model --prompt fox {SMALL}")));
    second().fails(3, &["that other runs have claimed"]);
    drop(first);
    second().succeeds();
    assert_eq!(sandbox.list("shm"), [""; 0]);
}

#[test]
fn a_cgroups_memory_high_lowers_the_budget() {
    let Some(sandbox) = Sandbox::with_own_machine(6000) else { return };
    for (file, bytes) in [("high", 800 << 20), ("current", 100 << 20)] {
        sandbox.write(&format!("cgroup/memory.{file}"), format!("{bytes}\n"));
    }
    // The reserve is an eighth of the limit.
    assert_eq!(sandbox.budget_mib(), 800 - 100 - 100);
}

/// The kernel lists the flags of each open file, and only direct reading sets `O_DIRECT`.
#[test]
fn cuda_auto_io_uses_the_page_cache_only_if_the_cgroup_has_room_for_the_weights() {
    let Some(sandbox) = has_simulator().then(|| Sandbox::with_own_machine(6000)).flatten() else { return };
    let words = ENDLESS.replace("cpu", "cuda").replace("256", "32");
    let is_mapped = |high_mib: u64| {
        sandbox.write("cgroup/memory.high", format!("{}\n", high_mib << 20));
        sandbox.write("cgroup/memory.current", "0\n");
        let mut command = sandbox.on_own_machine(&format!("{words} --seed {high_mib}"));
        let before = sandbox.states().len();
        let run = Running(command.env("CUDASIM_DEVICE", "h100").stderr(Stdio::null()).spawn().unwrap());
        wait_until("a pass is saved", || sandbox.states().len() > before);
        let files = std::fs::read_dir(format!("/proc/{}/fdinfo", run.0.id())).unwrap();
        !files.filter_map(|file| std::fs::read_to_string(file.ok()?.path()).ok()).any(|info| {
            let flags = info.lines().find_map(|line| line.strip_prefix("flags:")).unwrap();
            u32::from_str_radix(flags.trim(), 8).unwrap() & rustix::fs::OFlags::DIRECT.bits() != 0
        })
    };
    assert_eq!([4000, 100].map(is_mapped), [true, false]);
}

#[test]
fn cuda_an_arena_that_cannot_be_allocated_shrinks_down_to_the_smallest_plan() {
    if !has_simulator() {
        return;
    }
    let sandbox = Sandbox::new();
    let run = |limit_mib: u64| {
        let words = format!("{TINY_ON_CUDA} --transformer deep --report report.json");
        sandbox.simulated(&words, &[("CUDASIM_ALLOC_LIMIT_MIB", &limit_mib.to_string())])
    };
    // Its resident layers take most of the arena.
    let mut model = h3run_plan::Model::from_toml(include_str!("../../src/weights/tiny.toml"));
    (model.transformer.ffn_dim, model.transformer.num_layers) = (4096, 12);
    h3run::for_benchmarks::write_random_model(&sandbox.path("deep"), &model).unwrap();
    let report = || serde_json::from_slice::<Value>(&sandbox.read("report.json")).unwrap();
    let arena_mib = || report()["arena_bytes"].as_u64().unwrap() >> 20;
    assert!(!run(1000).succeeds().stderr.contains("could not be allocated"));
    let whole_mib = arena_mib();
    // The simulator's limit counts the pinned staging memory too.
    assert!(run(whole_mib + 64).succeeds().stderr.contains("fewer resident layers"));
    assert!(arena_mib() < whole_mib);
    run(16).fails(3, &["could not allocate", "drop_caches"]);
}

#[test]
fn cuda_a_run_allocates_its_forecast_and_all_before_its_first_launch() {
    if !has_simulator() {
        return;
    }
    let (sandbox, words) = (Sandbox::new(), format!("{TINY_ON_CUDA} --linear int8 --report report.json"));
    sandbox.simulated(&words, &[("CUDASIM_REPORT", "counts.json")]).succeeds();
    let [report, counts] =
        ["report.json", "counts.json"].map(|file| serde_json::from_slice::<Value>(&sandbox.read(file)).unwrap());
    for (kind, part) in [("device", "arena_bytes"), ("pinned", "staging_bytes")] {
        let counted = &counts["allocations"][kind];
        assert!(counted["bytes"] == report[part] && counted["after_first_launch"] == 0, "{counted} {report}");
    }
}

#[test]
fn cuda_an_old_driver_is_refused_and_an_old_cublaslt_is_warned_of() {
    if !has_simulator() {
        return;
    }
    let sandbox = Sandbox::new();
    let run = |variable, version| sandbox.simulated(TINY_ON_CUDA, &[(variable, version)]);
    run("CUDASIM_DRIVER_VERSION", "12040").fails(2, &["for CUDA 12.4", "driver 580"]);
    let on_auto = sandbox.simulated(&TINY_ON_CUDA.replace("cuda", "auto"), &[("CUDASIM_DRIVER_VERSION", "12040")]);
    let said = on_auto.succeeds().stderr;
    assert!(said.contains("warning: the NVIDIA driver is for CUDA 12.4") && said.contains("on the CPU"), "{said}");
    let said = run("CUDASIM_CUBLASLT_VERSION", "130002").succeeds().stderr;
    assert!(said.contains("warning: cuBLASLt is 13.0") && said.contains("upgrade libcublas-13-0"), "{said}");
    assert!(!run("CUDASIM_CUBLASLT_VERSION", "130100").succeeds().stderr.contains("cuBLASLt"));
    let doctor = "doctor --skip context,disk,kernels,pipeline,rows,speed --width 32 --height 32 --num-frames 22";
    let said = sandbox.simulated(doctor, &[("CUDASIM_CUBLASLT_VERSION", "130002")]).stdout;
    assert!(said.contains("warning: cuBLASLt is 13.0"), "{said}");
    // Only GB10 needs the later release.
    let said = sandbox.simulated(doctor, &[("CUDASIM_CUBLASLT_VERSION", "130002"), ("CUDASIM_DEVICE", "h100")]).stdout;
    assert!(said.contains("(sm_90)") && !said.contains("warning: cuBLASLt"), "{said}");
}
