#[path = "../../../../tests/common/hub_server.rs"]
mod hub_server;

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use tempfile::TempDir;

use super::names::RepoPath;
use super::proxy::Proxies;
use super::wait::never_stop;
use super::*;
use crate::error::{ErrorKind, Result};
use hub_server::{COMMIT, Fault, HubServer};

const ID: &str = "owner/model";
const SHARD: &str = "dit/shard-1.safetensors";
/// The million-letter example in the SHA-256 standard, so that the expected hash is independent of our code.
const SHARD_BYTES: usize = 1_000_000;
const SHARD_SHA256: &str = "cdc76e5c9914fb9281a1c7e284d73e67f1809a48a497200e046d39ccc7112cd0";
/// This file's contents never repeat, so a misplaced range shows. It has no SHA-256, so no fresh start can hide the
/// mistake.
const UNHASHED: &str = "dit/shard-2.safetensors";

struct TestHub {
    root: TempDir,
    server: HubServer,
    settings: Settings,
}

impl TestHub {
    fn new() -> Self {
        let root = tempfile::tempdir().unwrap();
        let served = root.path().join("served");
        write(served.join("config.json"), "{}");
        write(served.join(SHARD), "a".repeat(SHARD_BYTES));
        write(served.join(UNHASHED), (0..100_000).map(|number| number.to_string()).collect::<String>());
        let server = HubServer::start(ID, &served);
        server.behaviour().etags.insert(SHARD.into(), SHARD_SHA256.into());
        let settings = Settings {
            cache: root.path().join("cache"),
            endpoint: server.endpoint(),
            token: None,
            offline: false,
            proxies: Proxies::default(),
            timeout: Duration::from_secs(60),
            retry_pause: Duration::from_millis(1),
        };
        Self { root, server, settings }
    }

    fn open(&self, id: &str) -> Result<Repo> {
        Repo::open(id, self.settings.clone())
    }

    fn fetch(&self, files: &[&str]) -> Result {
        self.open(ID)?.fetch(&files.iter().map(|&file| file.into()).collect::<Vec<_>>(), &never_stop())
    }

    fn served(&self, file: &str) -> PathBuf {
        self.root.path().join("served").join(file)
    }

    fn cached(&self, path: &str) -> PathBuf {
        self.settings.cache.join("models--owner--model").join(path)
    }

    fn in_snapshot(&self, file: &str) -> PathBuf {
        self.cached(&format!("snapshots/{COMMIT}/{file}"))
    }

    fn partial(&self) -> PathBuf {
        self.cached(&format!("blobs/{SHARD_SHA256}.incomplete"))
    }

    fn transfer_starts(&self) -> Vec<usize> {
        self.server.transfers().into_iter().map(|(_, start)| start).collect()
    }

    #[track_caller]
    fn assert_fetches(&self, file: &str) {
        self.fetch(&[file]).unwrap();
        assert!(fs::read(self.in_snapshot(file)).unwrap() == fs::read(self.served(file)).unwrap());
    }

    /// Fetches the shard, and interrupts that once `is_time` holds.
    fn fetch_and_interrupt(&self, is_time: impl Fn() -> bool) -> Result {
        let (repo, stop) = (self.open(ID)?, AtomicBool::new(false));
        thread::scope(|scope| {
            let fetch = scope.spawn(|| repo.fetch(&[SHARD.into()], &stop));
            while !is_time() && !fetch.is_finished() {
                thread::sleep(Duration::from_millis(5));
            }
            stop.store(true, Ordering::Relaxed);
            let stopped = Instant::now();
            let outcome = fetch.join().unwrap();
            assert!(stopped.elapsed() < self.settings.timeout / 4);
            outcome
        })
    }
}

fn write(path: PathBuf, contents: impl AsRef<[u8]>) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, contents).unwrap();
}

const FAILED: u8 = 1;
const BAD_INPUT: u8 = 2;

#[track_caller]
fn assert_error<T>(outcome: Result<T>, exit_status: u8, phrases: &[&str]) {
    let error = outcome.err().expect("an error");
    assert_eq!(error.kind().exit_status(), exit_status, "{error}");
    assert!(phrases.iter().all(|phrase| error.to_string().contains(phrase)), "{error}");
}

#[test]
fn ids_are_told_from_paths() {
    for id in ["Owner/Model-3.1_b", "a/b@v1.0", "a/b@refs/pr/1"] {
        assert!(is_id(id), "{id}");
    }
    for path in ["", "model", "./model", "../a", "/a/b", "a/b/", "a/b/c", "~/a", "a/b c", "a--b/c", "a/b@", "a/b@../c"]
    {
        assert!(!is_id(path), "{path}");
    }
}

#[test]
fn a_files_id_is_split_after_its_revision() {
    assert_eq!(split_file_id("a/b/c/d.x"), Some(("a/b", "c/d.x")));
    assert_eq!(split_file_id("a/b@v1/d.x"), Some(("a/b@v1", "d.x")));
    assert_eq!(split_file_id("a/b@refs/pr/1/c/d.x"), Some(("a/b@refs/pr/1", "c/d.x")));
    for path in ["a/d.x", "/a/b/d.x", "./a/b/d.x", "a/b/../d.x"] {
        assert_eq!(split_file_id(path), None, "{path}");
    }
}

#[test]
fn variables_are_read_with_pythons_precedence() {
    let home = tempfile::tempdir().unwrap();
    let read = |variables: &[(&str, &str)]| {
        let lookup = |name: &str| variables.iter().find(|pair| pair.0 == name).map(|pair| pair.1.to_owned());
        Settings::from_variables(lookup, Some(home.path().into()))
    };
    let cache = |variables| read(variables).unwrap().cache;
    assert_eq!(cache(&[("HF_HOME", "")]), home.path().join(".cache/huggingface/hub"));
    assert_eq!(cache(&[("XDG_CACHE_HOME", "~/x")]), home.path().join("x/huggingface/hub"));
    assert_eq!(cache(&[("XDG_CACHE_HOME", "~/x"), ("HF_HOME", "~/$A"), ("A", "h")]), home.path().join("h/hub"));
    assert_eq!(cache(&[("HF_HOME", "~/h"), ("HF_HUB_CACHE", "~/c")]), home.path().join("c"));
    assert_eq!(cache(&[("HF_HUB_CACHE", "~")]), home.path());
    assert_eq!(
        cache(&[("HF_HUB_CACHE", "/${A}b/$A.c/$Ab/${B}/~/${A/$"), ("A", "$x")]),
        Path::new("/$xb/$x.c/$Ab/${B}/~/${A/$")
    );

    let token = |variables| read(variables).unwrap().token;
    assert_eq!(token(&[]), None);
    write(home.path().join(".cache/huggingface/token"), "from-file\n");
    assert_eq!(token(&[("HF_TOKEN", " ")]).unwrap(), "from-file");
    assert_eq!(token(&[("HF_TOKEN", "from-variable")]).unwrap(), "from-variable");
    assert_eq!(token(&[("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")]), None);

    assert!(read(&[("HF_HUB_OFFLINE", "yes")]).unwrap().offline);
    assert!(!read(&[("HF_HUB_OFFLINE", "0"), ("TRANSFORMERS_OFFLINE", "1")]).unwrap().offline);
    assert_eq!(read(&[("HF_ENDPOINT", "http://127.0.0.1:1")]).unwrap().endpoint, "http://127.0.0.1:1");
    assert_error(read(&[("HF_HUB_DOWNLOAD_TIMEOUT", "0")]), BAD_INPUT, &["HF_HUB_DOWNLOAD_TIMEOUT"]);
    assert_error(Settings::from_variables(|_| None, None), BAD_INPUT, &["HF_HOME"]);
}

#[test]
fn only_what_is_asked_for_lands_in_the_standard_layout() {
    let hub = TestHub::new();
    let repo = hub.open(ID).unwrap();
    assert!(repo.fetch_if_exists("config.json").unwrap());
    assert!(!repo.fetch_if_exists("vae/absent.json").unwrap());
    hub.assert_fetches(SHARD);

    assert_eq!(repo.folder(), hub.in_snapshot(""));
    assert_eq!(fs::read_to_string(hub.cached("refs/main")).unwrap(), COMMIT);
    assert_eq!(fs::read_to_string(hub.in_snapshot("config.json")).unwrap(), "{}");
    assert_eq!(fs::read_link(hub.in_snapshot(SHARD)).unwrap(), Path::new("../../../blobs").join(SHARD_SHA256));
    assert!(hub.cached(&format!(".no_exist/{COMMIT}/vae/absent.json")).is_file());
    assert!(!hub.partial().exists());
    assert_eq!(hub.server.transfers(), [("config.json".into(), 0), (SHARD.into(), 0)]);

    hub.server.forget_requests();
    assert!(!hub.open(ID).unwrap().fetch_if_exists("vae/absent.json").unwrap());
    hub.fetch(&[SHARD, "config.json"]).unwrap();
    assert!(hub.server.requests().is_empty());
}

#[test]
fn another_tools_cache_is_used_with_no_request() {
    let mut hub = TestHub::new();
    write(hub.cached("refs/main"), COMMIT);
    write(hub.in_snapshot(SHARD), "a copy, not a link");
    let listing = format!(r#"{{"format_version": 1, "files": {{"{SHARD}": {{}}, "config.json": {{}}}}}}"#);
    write(hub.cached(&format!("trees/{COMMIT}.json")), listing);
    for offline in [false, true] {
        hub.settings.offline = offline;
        hub.fetch(&[SHARD]).unwrap();
        assert!(!hub.open(&format!("{ID}@{COMMIT}")).unwrap().fetch_if_exists("unlisted.json").unwrap());
    }
    assert_error(hub.open(ID).unwrap().fetch_if_exists("config.json"), BAD_INPUT, &["config.json", "HF_HUB_OFFLINE"]);
    assert_error(hub.fetch(&[UNHASHED]), BAD_INPUT, &["has no file"]);
    assert_error(hub.open("owner/other"), BAD_INPUT, &["owner/other", "local folder", "HF_HUB_OFFLINE"]);
    assert!(hub.server.requests().is_empty());
}

#[test]
fn equal_files_share_a_blob_and_a_lost_blob_is_replaced() {
    let hub = TestHub::new();
    write(hub.served("copy/config.json"), "{}");
    hub.fetch(&["config.json", "copy/config.json", "config.json"]).unwrap();
    assert_eq!(hub.server.transfers().len(), 1);
    fs::remove_file(hub.in_snapshot("copy/config.json").canonicalize().unwrap()).unwrap();
    hub.assert_fetches("config.json");
}

#[test]
fn odd_names_empty_files_and_revisions_work() {
    let hub = TestHub::new();
    write(hub.served("a b/50%#?é.txt"), "");
    hub.assert_fetches("a b/50%#?é.txt");
    hub.open("owner/model@refs/pr/1").unwrap();
    assert_eq!(fs::read_to_string(hub.cached("refs/refs/pr/1")).unwrap(), COMMIT);
}

#[test]
fn the_token_follows_relative_redirects_but_never_leaves_the_endpoint() {
    let mut hub = TestHub::new();
    hub.server.behaviour().required_token = Some("secret".into());
    assert_error(hub.fetch(&[SHARD]), BAD_INPUT, &["licence", "HF_TOKEN", &format!("{}/{ID}", hub.server.endpoint())]);
    hub.settings.token = Some("another".into());
    assert_error(hub.fetch(&[SHARD]), BAD_INPUT, &["gated"]);
    hub.settings.token = Some("sec\u{1}ret".into());
    assert_error(hub.fetch(&[SHARD]), BAD_INPUT, &["characters", "HF_TOKEN"]);

    hub.server.forget_requests();
    hub.settings.token = Some("secret".into());
    hub.assert_fetches("config.json");
    hub.assert_fetches(SHARD);
    let requests = hub.server.requests();
    assert!(requests.iter().any(|request| request.to_storage_host));
    for request in requests {
        assert_eq!(request.authorization.as_deref(), (!request.to_storage_host).then_some("Bearer secret"));
    }
}

#[test]
fn a_redirect_loop_ends() {
    let hub = TestHub::new();
    hub.server.behaviour().header_overrides.insert("location", "config.json".into());
    assert_error(hub.fetch(&["config.json"]), FAILED, &["too many"]);
}

#[test]
fn a_transfer_resumes_as_often_as_it_gains_ground() {
    let hub = TestHub::new();
    hub.server.behaviour().faults = [Fault::CutAfterBytes(1000); 10].into();
    hub.server.behaviour().faults.extend([Fault::Status(503), Fault::Status(403)]);
    hub.assert_fetches(UNHASHED);
    assert_eq!(hub.transfer_starts(), (0..13).map(|cuts| cuts.min(10) * 1000).collect::<Vec<_>>());
}

#[test]
fn a_stalled_transfer_times_out_and_resumes() {
    let mut hub = TestHub::new();
    hub.settings.timeout = Duration::from_secs(1);
    hub.server.behaviour().faults = [Fault::StallAfterBytes(1000)].into();
    hub.assert_fetches(UNHASHED);
    assert_eq!(hub.transfer_starts(), [0, 1000]);
}

#[test]
fn a_server_that_ignores_ranges_gives_the_right_file_or_a_bounded_failure() {
    let hub = TestHub::new();
    hub.server.behaviour().ignores_range = true;
    hub.server.behaviour().faults = [Fault::CutAfterBytes(1000); 9].into();
    assert_error(hub.fetch(&[UNHASHED]), FAILED, &[UNHASHED, "resume"]);
    hub.assert_fetches(UNHASHED);
    assert_eq!(hub.transfer_starts()[1..], [1000; 9]);
}

#[test]
fn a_range_that_would_leave_a_hole_is_refused() {
    let hub = TestHub::new();
    hub.server.behaviour().faults = [Fault::CutAfterBytes(1000)].into();
    hub.server.behaviour().header_overrides.insert("content-range", "bytes 2000-2999/3000".into());
    assert_error(hub.fetch(&[UNHASHED]), FAILED, &["wrong part"]);
}

#[test]
fn an_interrupted_download_resumes_in_the_next_run() {
    let hub = TestHub::new();
    hub.server.behaviour().faults = [Fault::StallAfterBytes(300_000)].into();
    let outcome = hub.fetch_and_interrupt(|| fs::metadata(hub.partial()).is_ok_and(|file| file.len() == 300_000));
    assert!(matches!(outcome, Err(ref error) if error.kind() == ErrorKind::Interrupted));
    assert!(!hub.in_snapshot(SHARD).exists());
    hub.assert_fetches(SHARD);
    assert_eq!(hub.transfer_starts(), [0, 300_000]);
}

#[test]
fn a_partial_file_is_checked_and_if_damaged_fetched_afresh() {
    for (partial, starts) in
        [("a".repeat(SHARD_BYTES), &[][..]), ("b".into(), &[1, 0]), ("a".repeat(SHARD_BYTES + 1), &[0])]
    {
        let hub = TestHub::new();
        write(hub.partial(), partial);
        hub.assert_fetches(SHARD);
        assert_eq!(hub.transfer_starts(), starts);
    }
}

#[test]
fn a_corrupt_body_never_reaches_the_snapshot() {
    for (file, fault) in [(SHARD, Fault::FlipLastByte), (UNHASHED, Fault::AddAByte)] {
        let hub = TestHub::new();
        hub.server.behaviour().faults = [fault; 2].into();
        assert_error(hub.fetch(&[file]), FAILED, &[file, "SHA-256"]);
        assert!(!hub.in_snapshot(file).exists());
        assert!(fs::read_dir(hub.cached("blobs")).unwrap().all(|entry| entry.unwrap().metadata().unwrap().len() == 0));
    }
}

#[test]
fn a_blob_that_another_process_is_writing_is_left_to_it() {
    let hub = TestHub::new();
    let path = hub.settings.cache.join(format!(".locks/models--owner--model/{SHARD_SHA256}.lock"));
    write(path.clone(), "");
    let lock = File::open(path).unwrap();
    lock.lock().unwrap();
    let start = Instant::now();
    let outcome = hub.fetch_and_interrupt(|| start.elapsed() > Duration::from_millis(300));
    assert!(matches!(outcome, Err(ref error) if error.kind() == ErrorKind::Interrupted));
    thread::scope(|scope| {
        scope.spawn(|| hub.assert_fetches(SHARD));
        thread::sleep(Duration::from_millis(100));
        write(hub.cached(&format!("blobs/{SHARD_SHA256}")), "a".repeat(SHARD_BYTES));
        lock.unlock().unwrap();
    });
    assert!(hub.server.transfers().is_empty());
}

#[test]
fn too_little_space_or_a_missing_file_is_refused_before_any_transfer() {
    let hub = TestHub::new();
    assert_error(hub.fetch(&[SHARD, "lost.safetensors"]), BAD_INPUT, &["has no file lost.safetensors"]);
    hub.server.behaviour().header_overrides.insert("x-linked-size", 10_u64.pow(18).to_string());
    assert_error(hub.fetch(&[SHARD, UNHASHED]), FAILED, &["needs 2.00 EB", "free", "HF_HOME"]);
    assert!(hub.server.transfers().is_empty());
}

#[test]
fn only_the_remainder_needs_space() {
    let hub = TestHub::new();
    write(hub.partial(), [b'a'; 1000]);
    let repo = hub.open(ID).unwrap();
    let remote = repo.describe(&RepoPath::parse(SHARD).unwrap(), &never_stop()).unwrap().unwrap();
    assert_eq!(download::remaining_bytes(&repo.snapshot, &remote), 999_000);
}

#[test]
fn disk_failures_name_the_remedy() {
    let hub = TestHub::new();
    write(hub.settings.cache.clone(), "a file where the cache should be");
    assert_error(hub.open(ID), FAILED, &["HF_HOME", "write"]);
    let full = cache::disk_error(Path::new("blob"))(rustix::io::Errno::NOSPC.into());
    assert_error::<()>(Err(full), FAILED, &["blob", "make room", "HF_HOME"]);
}

#[test]
fn unknown_repositories_and_revisions_leave_nothing_behind() {
    let hub = TestHub::new();
    assert_error(hub.open("models/typo"), BAD_INPUT, &["models/typo", "local folder", "HF_TOKEN"]);
    assert_error(hub.open("owner/model@v9"), BAD_INPUT, &["no revision v9"]);
    assert!(!hub.settings.cache.exists());
}

#[test]
fn a_cached_commit_that_the_hub_has_dropped_names_the_ref_to_delete() {
    let hub = TestHub::new();
    hub.server.behaviour().claimed_commit = Some("e".repeat(40));
    assert_error(hub.fetch(&[SHARD]), BAD_INPUT, &["delete", "refs/main"]);
}

#[test]
fn a_silent_or_malformed_endpoint_is_named() {
    let mut hub = TestHub::new();
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    hub.settings.timeout = Duration::from_millis(50);
    for scheme in ["http", "https"] {
        hub.settings.endpoint = format!("{scheme}://{}", silent.local_addr().unwrap());
        assert_error(hub.open(ID), FAILED, &[&hub.settings.endpoint, "HF_ENDPOINT"]);
    }
    hub.settings.endpoint = "no scheme".into();
    assert_error(hub.open(ID), BAD_INPUT, &["HF_ENDPOINT"]);
}

#[test]
fn a_mirrors_bare_404_is_an_absent_file_and_is_remembered_if_its_listing_agrees() {
    for lists_no_files in [false, true] {
        let hub = TestHub::new();
        hub.server.behaviour().is_mirror = true;
        hub.server.behaviour().lists_no_files = lists_no_files;
        // The first file is looked for with the listing in hand, and the second from a cached revision.
        for file in ["first.json", "second.json"] {
            assert!(!hub.open(ID).unwrap().fetch_if_exists(file).unwrap());
            assert_eq!(hub.cached(&format!(".no_exist/{COMMIT}/{file}")).exists(), !lists_no_files);
        }
        hub.assert_fetches(SHARD);
    }
}

#[test]
fn a_mirrors_other_refusals_are_told_apart() {
    let hub = TestHub::new();
    hub.server.behaviour().is_mirror = true;
    assert_error(hub.open("owner/model@v9"), BAD_INPUT, &["no revision v9"]);
    assert_error(hub.open("owner/other"), BAD_INPUT, &["403 Forbidden (not mirrored)", "owner/other", "HF_ENDPOINT"]);
    write(hub.cached("refs/main"), "e".repeat(40));
    write(hub.cached(&format!("snapshots/{}/README.md", "e".repeat(40))), "");
    assert_error(hub.fetch(&[SHARD]), BAD_INPUT, &["no longer has the cached commit", "h3run pull --refresh"]);
}

#[test]
fn a_rate_limit_is_waited_out_only_if_it_is_used_up_and_ends_soon() {
    let hub = TestHub::new();
    let limit = |name, value: &str| (429, vec![(name, value.to_owned())]);
    let start = Instant::now();
    hub.server.behaviour().refusals = [limit("ratelimit", r#""api";r=9;t=299"#), limit("retry-after", "0")].into();
    hub.assert_fetches("config.json");
    assert!((1..100).contains(&start.elapsed().as_secs()));

    hub.server.behaviour().refusals = [limit("retry-after", "86399")].into();
    assert_error(hub.fetch(&[SHARD]), FAILED, &["429", "wait 86400 s", "hf auth login"]);

    hub.server.forget_requests();
    hub.server.behaviour().refusals = [limit("ratelimit", r#""resolvers";r=0;t=299"#)].into();
    let start = Instant::now();
    let outcome = hub.fetch_and_interrupt(|| start.elapsed() > Duration::from_millis(300));
    assert!(
        matches!(outcome, Err(ref error) if error.kind() == ErrorKind::Interrupted) && hub.server.requests().len() <= 1
    );
}

#[test]
fn the_hubs_own_message_is_shown_without_control_characters() {
    let hub = TestHub::new();
    hub.server.behaviour().refusals = [(403, vec![("x-error-message", "Access\tis\u{9b}disabled.".into())])].into();
    assert_error(hub.open(ID), BAD_INPUT, &["403 Forbidden (Access is disabled.)"]);
}

#[test]
fn an_expired_token_is_sent_once_and_a_gated_model_then_names_the_login() {
    let mut hub = TestHub::new();
    hub.settings.token = Some("expired".into());
    hub.server.behaviour().rejects_tokens = true;
    hub.assert_fetches(SHARD);
    assert_eq!(hub.server.requests().iter().filter(|request| request.authorization.is_some()).count(), 1);
    hub.server.behaviour().required_token = Some("fresh".into());
    assert_error(hub.fetch(&[UNHASHED]), BAD_INPUT, &["gated", "hf auth login"]);
}

#[test]
fn a_sha256_repositorys_object_id_is_checked_as_one() {
    let hub = TestHub::new();
    // From `printf '{}' | git hash-object --stdin`, in a repository made with `--object-format=sha256`.
    let object_id = "f1763e2b60578aec547424aecd0574d432968c9d845353fcdc2e1ecb809596d2";
    hub.server.publish(ID, &"c".repeat(64), &hub.served(""));
    hub.server.behaviour().etags.insert("config.json".into(), object_id.into());
    hub.server.behaviour().faults = [Fault::FlipLastByte; 2].into();
    assert_error(hub.fetch(&["config.json"]), FAILED, &["SHA-256"]);
    hub.fetch(&["config.json"]).unwrap();
    assert_eq!(fs::read_to_string(hub.open(ID).unwrap().folder().join("config.json")).unwrap(), "{}");
}

#[test]
fn a_size_that_head_leaves_out_is_found_with_get() {
    for methods in [vec!["HEAD"], vec!["HEAD", "GET"]] {
        let hub = TestHub::new();
        hub.server.behaviour().is_mirror = true;
        hub.server.behaviour().methods_without_length = methods;
        hub.assert_fetches("config.json");
        hub.assert_fetches(SHARD);
    }
}

#[test]
fn https_proxy_is_used_although_all_proxy_names_socks() {
    use std::io::{BufRead, BufReader};
    let mut hub = TestHub::new();
    let proxy = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let (proxy_address, endpoint) = (proxy.local_addr().unwrap(), hub.server.endpoint());
    let (sender, request_lines) = std::sync::mpsc::channel();
    thread::spawn(move || {
        proxy.incoming().try_for_each(|stream| sender.send(BufReader::new(stream.unwrap()).lines().next()))
    });
    hub.settings.proxies = Proxies::from_variables(|name| match name {
        "https_proxy" => Some(format!("http://{proxy_address}")),
        "all_proxy" => Some(format!("socks5://{proxy_address}")),
        _ => None,
    });
    assert_error(hub.open(ID), BAD_INPUT, &["all_proxy", "SOCKS", "http_proxy"]);

    hub.settings.endpoint = endpoint.replace("http", "https");
    assert_error(hub.open(ID), FAILED, &[&format!("through the proxy {proxy_address}")]);
    let line = request_lines.try_recv().unwrap().unwrap().unwrap();
    assert_eq!(line, format!("CONNECT {} HTTP/1.1", endpoint.trim_start_matches("http://")));
    assert!(hub.server.requests().is_empty());
}

#[test]
fn names_cannot_lead_out_of_the_cache() {
    let hub = TestHub::new();
    hub.server.behaviour().claimed_commit = Some("../../../escaped".into());
    assert_error(hub.open(ID), FAILED, &["commit hash"]);
    hub.server.behaviour().claimed_commit = None;

    write(hub.cached("refs/main"), "../../../served");
    let repo = hub.open(ID).unwrap();
    assert_eq!(repo.folder(), hub.in_snapshot(""));

    let absolute = hub.served("config.json");
    for file in ["../../../../served/config.json", absolute.to_str().unwrap(), "", "a//b", "a\0b"] {
        assert_error(repo.fetch_if_exists(file), BAD_INPUT, &["not a path inside"]);
        assert_error(hub.fetch(&[file]), BAD_INPUT, &["not a path inside"]);
    }
    for etag in ["../../../escaped", "..", ""] {
        hub.server.behaviour().etags.insert(SHARD.into(), etag.into());
        assert_error(hub.fetch(&[SHARD]), FAILED, &["ETag"]);
    }
    assert!(!hub.root.path().join("escaped").exists());
}

#[test]
fn a_pinned_file_is_kept_only_with_its_own_hash_whatever_the_server_lists() {
    let hub = TestHub::new();
    let wrong_hash = SHARD_SHA256.replace('c', "d");
    let [right, wrong] = [SHARD_SHA256, &wrong_hash].map(|sha256| PinnedOnHub { id: ID, file: SHARD, sha256 });
    let refusal = || wrong.fetch(&hub.settings).unwrap_err().to_string();
    assert!(refusal().contains("does not have the SHA-256") && hub.server.transfers().is_empty());
    hub.server.behaviour().etags.clear();
    assert!(refusal().contains("wrong length or SHA-256") && right.cached(&hub.settings).is_none());

    let path = right.fetch(&hub.settings).unwrap();
    assert_eq!(fs::read(&path).unwrap(), fs::read(hub.served(SHARD)).unwrap());
    hub.server.forget_requests();
    assert_eq!(right.fetch(&hub.settings).unwrap(), path);
    assert!(wrong.cached(&hub.settings).is_none() && refusal().contains("does not have the SHA-256"));
    assert!(hub.server.requests().is_empty());
}
