//! What Linux says about memory.

use crate::error::{Error, Result};
use std::fs::read_to_string;
use std::path::Path;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HostMemory {
    pub total_bytes: u64,
    /// The available memory, which includes reclaimable page cache and excludes swap.
    pub available_bytes: u64,
}

/// The number after `key` in a file of `key value` lines.
fn field(text: &str, key: &str) -> Option<u64> {
    let mut words = text.lines().map(str::split_whitespace).find(|words| words.clone().next() == Some(key))?;
    words.nth(1)?.parse().ok()
}

/// The most memory that this process has had resident. GPU memory is not in it, even on a Spark.
pub fn resident_peak_bytes() -> Option<u64> {
    Some(field(&read_to_string("/proc/self/status").ok()?, "VmHWM:")? << 10)
}

impl HostMemory {
    pub fn read() -> Result<Self> {
        let text = read_to_string("/proc/meminfo").unwrap_or_default();
        match (field(&text, "MemTotal:"), field(&text, "MemAvailable:")) {
            (Some(total), Some(available)) => Ok(Self { total_bytes: total << 10, available_bytes: available << 10 }),
            _ => Err(Error::failed("/proc/meminfo gives no MemAvailable; h3run needs Linux, with /proc mounted")),
        }
    }

    /// What this process can fill, with its own pages or with the page cache: the host's memory or the cgroup's.
    pub fn for_this_process() -> Result<Self> {
        let host = Self::read()?;
        Ok(Self::of_cgroup().filter(|cgroup| cgroup.available_bytes < host.available_bytes).unwrap_or(host))
    }

    /// The tightest limit on this process's cgroup or on one above it. `memory.high` counts as a limit: above it the
    /// kernel throttles the process almost to a halt.
    fn of_cgroup() -> Option<Self> {
        Self::of_cgroup_in(Path::new("/sys/fs/cgroup"), &read_to_string("/proc/self/cgroup").ok()?)
    }

    fn of_cgroup_in(root: &Path, membership: &str) -> Option<Self> {
        let limits = membership.lines().filter_map(|line| {
            let (controllers, group) = line.split_once(':')?.1.split_once(":/")?;
            // The mount point, the limits, the usage, and the prefix of hierarchical counts, in versions 2 and 1.
            let (mount, limits, usage, prefix) = match controllers {
                "" => ("", &["memory.max", "memory.high"][..], "memory.current", ""),
                "memory" => ("memory", &["memory.limit_in_bytes"][..], "memory.usage_in_bytes", "total_"),
                _ => return None,
            };
            Some(Path::new(group).ancestors().filter_map(move |group| {
                let read = |file| read_to_string(root.join(mount).join(group).join(file)).unwrap_or_default();
                let number = |file| read(file).trim().parse::<u64>().ok();
                let (total_bytes, used_bytes) = (limits.iter().copied().filter_map(number).min()?, number(usage)?);
                let counts = read("memory.stat");
                let cached =
                    ["active_file", "inactive_file"].iter().filter_map(|key| field(&counts, &format!("{prefix}{key}")));
                Some(Self {
                    total_bytes,
                    available_bytes: total_bytes.saturating_sub(used_bytes.saturating_sub(cached.sum())),
                })
            }))
        });
        limits.flatten().min_by_key(|memory| memory.available_bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cgroups(files: &[(&str, &str)], membership: &str) -> Option<HostMemory> {
        let root = tempfile::tempdir().unwrap();
        for (file, text) in files {
            let path = root.path().join(file);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
        HostMemory::of_cgroup_in(root.path(), membership)
    }

    #[test]
    fn a_limit_on_a_parent_counts_and_the_page_cache_does_not() {
        let files = [
            ("jobs/memory.max", "1000\n"),
            ("jobs/memory.current", "700\n"),
            ("jobs/memory.stat", "anon 300\nactive_file 100\ninactive_file 300\n"),
            ("jobs/mine/memory.max", "max\n"),
            ("jobs/mine/memory.current", "10\n"),
        ];
        assert_eq!(cgroups(&files, "0::/jobs/mine\n"), Some(HostMemory { total_bytes: 1000, available_bytes: 700 }));
        assert_eq!(cgroups(&files, "0::/other\n"), None);
    }

    #[test]
    fn the_lower_of_memory_high_and_memory_max_is_the_limit() {
        for (high, max) in [("600", "max"), ("600", "1000"), ("max", "600"), ("1000", "600")] {
            let files = [("job/memory.high", high), ("job/memory.max", max), ("job/memory.current", "100")];
            assert_eq!(cgroups(&files, "0::/job"), Some(HostMemory { total_bytes: 600, available_bytes: 500 }));
        }
    }

    #[test]
    fn a_version_1_limit_is_found_inside_a_container() {
        let files = [("memory/memory.limit_in_bytes", "1000\n"), ("memory/memory.usage_in_bytes", "250\n")];
        let found = cgroups(&files, "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n");
        assert_eq!(found, Some(HostMemory { total_bytes: 1000, available_bytes: 750 }));
    }
}
