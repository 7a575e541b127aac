//! The link to the other ranks: whether they can join, how fast it is, and which interfaces NCCL has taken.

use super::Findings;
use crate::engine::ranks::of_software;
use crate::error::{Error, Result};
use crate::job::estimate::LINK_BYTES_PER_SECOND;
use crate::runtime::cuda::{Gpu, NcclLink, libraries};
use crate::runtime::rendezvous::Meeting;
use h3run_plan::Ranks;
use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::Path;

/// About what one exchange of a 768p pass sends.
const ROUND_BYTES: u64 = 64 << 20;
const ROUNDS: u32 = 4;
/// The rate below which the link counts as slow. Between Sparks, TCP over the fast cable reaches about 5 GB/s, and RDMA
/// 13.
const SLOW_BYTES_PER_SECOND: f64 = 8e9;

#[derive(Serialize)]
pub struct Link {
    rank: u32,
    count: u32,
    nccl: String,
    /// The rate in each direction, with both in use.
    bytes_per_second: f64,
    is_intact: bool,
    /// The interfaces that carried a good part of the bytes. There is none between the GPUs of one machine.
    interfaces: Vec<String>,
    /// What is wrong with the way that this machine is set up.
    #[serde(skip)]
    setup_warnings: Vec<String>,
}

pub fn measure(gpu: &Gpu, meeting: &Meeting) -> Result<Link> {
    let link = NcclLink::join(gpu, meeting, of_software(gpu, "doctor")?, meeting.timeout, Default::default())?;
    let (root, bytes) = (Path::new("/sys/class"), ROUND_BYTES * u64::from(ROUNDS));
    let before = sent_bytes(root);
    let (took, is_intact) = link.pass_around(ROUND_BYTES, ROUNDS)?;
    let is_busy =
        |name: &String, now: u64| before.get(name).is_some_and(|&before| now.saturating_sub(before) > bytes / 8);
    let interfaces =
        sent_bytes(root).into_iter().filter(|(name, now)| is_busy(name, *now)).map(|(name, _)| name).collect();
    link.broadcast(&mut [0])?;
    link.close();
    let (nccl, bytes_per_second) = (libraries::nccl()?.version, bytes as f64 / took.as_secs_f64());
    let mut setup_warnings = libraries::link_warnings(gpu);
    for device in roce_without_address(root) {
        setup_warnings
            .push(format!("{device} is up but has no IPv4 address; give one to each RoCE device of the cable"));
    }
    let Ranks { rank, count } = meeting.ranks;
    Ok(Link { rank, count, nccl, bytes_per_second, is_intact, interfaces, setup_warnings })
}

/// The active RoCE devices that have no IPv4 address. A Spark shows one cable as two RoCE devices, each of which
/// carries half of its rate. A device lists its addresses as GIDs, where those of IPv4 are mapped into IPv6.
fn roce_without_address(root: &Path) -> BTreeSet<String> {
    let read = |path: &Path| std::fs::read_to_string(path).unwrap_or_default();
    let mut names = BTreeSet::new();
    for device in root.join("infiniband").read_dir().into_iter().flatten().flatten() {
        let port = device.path().join("ports/1");
        let is_up = read(&port.join("state")).contains("ACTIVE") && read(&port.join("link_layer")).contains("Ethernet");
        let mut gids = port.join("gids").read_dir().into_iter().flatten().flatten();
        if is_up && !gids.any(|gid| read(&gid.path()).starts_with("0000:0000:0000:0000:0000:ffff:")) {
            names.insert(device.file_name().display().to_string());
        }
    }
    names
}

/// What each interface has sent so far. RDMA goes past the network's counters, and has its own, in units of 4 bytes.
fn sent_bytes(root: &Path) -> BTreeMap<String, u64> {
    let kinds =
        [("net", "statistics/tx_bytes", 1, "TCP"), ("infiniband", "ports/1/counters/port_xmit_data", 4, "RDMA")];
    let counters = kinds.into_iter().flat_map(|(class, file, unit_bytes, protocol)| {
        root.join(class).read_dir().into_iter().flatten().flatten().filter_map(move |device| {
            let count: u64 = std::fs::read_to_string(device.path().join(file)).ok()?.trim().parse().ok()?;
            Some((format!("{} ({protocol})", device.file_name().display()), count.saturating_mul(unit_bytes)))
        })
    });
    counters.collect()
}

impl Findings for Link {
    fn problem(&self) -> Option<Error> {
        (!self.is_intact).then(|| Error::failed("the bytes that came are not those that were sent"))
    }

    fn warning(&self) -> Option<String> {
        let mut warnings = self.setup_warnings.clone();
        if self.bytes_per_second < SLOW_BYTES_PER_SECOND {
            warnings.push(format!(
                "two Sparks reach {} GB/s, so NCCL has probably taken a slow interface; give both of the fast cable's \
                 RoCE devices IPv4 addresses, and name them in NCCL_SOCKET_IFNAME and NCCL_IB_HCA",
                LINK_BYTES_PER_SECOND / 1e9
            ));
        }
        (!warnings.is_empty()).then(|| warnings.join(". Also, "))
    }
}

impl fmt::Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { rank, count, nccl, bytes_per_second, interfaces, .. } = self;
        let way = if interfaces.is_empty() { "no network interface".into() } else { interfaces.join(" and ") };
        writeln!(f, "rank {rank} of {count}, with NCCL {nccl}")?;
        writeln!(f, "{:.2} GB/s each way, over {way}", bytes_per_second / 1e9)?;
        if let Some(problem) = self.problem() {
            writeln!(f, "{problem}")?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_kinds_of_counter_are_read_as_bytes() {
        let root = tempfile::tempdir().unwrap();
        for file in ["net/wlan0/statistics/tx_bytes", "infiniband/roce0/ports/1/counters/port_xmit_data"] {
            std::fs::create_dir_all(root.path().join(file).parent().unwrap()).unwrap();
            std::fs::write(root.path().join(file), "25\n").unwrap();
        }
        assert_eq!(sent_bytes(root.path()), [("roce0 (RDMA)".into(), 100), ("wlan0 (TCP)".into(), 25)].into());
    }

    #[test]
    fn a_roce_device_that_is_up_needs_an_ipv4_address() {
        let root = tempfile::tempdir().unwrap();
        let (local, ipv4) = ("fe80:0000:0000:0000:3e6d:66ff:fecc:b3b7", "0000:0000:0000:0000:0000:ffff:c0a8:6401");
        for (name, state, link_layer, last_gid) in [
            ("addressed", "4: ACTIVE", "Ethernet", ipv4),
            ("bare", "4: ACTIVE", "Ethernet", local),
            ("down", "1: DOWN", "Ethernet", local),
            ("other", "4: ACTIVE", "InfiniBand", local),
        ] {
            let port = root.path().join(format!("infiniband/{name}/ports/1"));
            std::fs::create_dir_all(port.join("gids")).unwrap();
            for (file, text) in [("state", state), ("link_layer", link_layer), ("gids/0", local), ("gids/2", last_gid)]
            {
                std::fs::write(port.join(file), format!("{text}\n")).unwrap();
            }
        }
        assert_eq!(roce_without_address(root.path()), ["bare".into()].into());
    }

    #[test]
    fn only_a_link_that_is_slower_than_rdma_is_warned_of() {
        let link = |bytes_per_second| Link {
            rank: 0,
            count: 2,
            nccl: String::new(),
            bytes_per_second,
            is_intact: true,
            interfaces: Vec::new(),
            setup_warnings: Vec::new(),
        };
        assert_eq!([0.1e9, 5e9, 12e9].map(|rate| link(rate).warning().is_some()), [true, true, false]);
    }
}
