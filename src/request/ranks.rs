//! The ranks of a command, from its settings and the variables of torchrun or mpirun, and what can be refused about
//! them before they meet.

use super::settings::values::Address;
use super::settings::{DeviceChoice, RankSettings, RunSettings};
use crate::error::{Error, Result};
use crate::runtime::rendezvous::Meeting;
use h3run_plan::{LEADER, Model, RANKS_MAX, Ranks};
use std::net::ToSocketAddrs;
use std::time::Duration;

/// torchrun's default.
const USUAL_PORT: u16 = 29_500;
const USUAL_TIMEOUT_SECONDS: u32 = 120;

/// The variables of torchrun, Open MPI and MPICH for the count, the rank, the local count and the local rank.
const LAUNCHERS: [[&str; 4]; 3] = [
    ["WORLD_SIZE", "RANK", "LOCAL_WORLD_SIZE", "LOCAL_RANK"],
    ["OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"],
    ["PMI_SIZE", "PMI_RANK", "MPI_LOCALNRANKS", "MPI_LOCALRANKID"],
];

#[derive(Clone, Debug, PartialEq)]
pub struct RankOptions {
    pub count: u32,
    /// This process's rank. A command that makes no video needs neither a rank nor a leader.
    pub rank: Option<u32>,
    /// Its number among the ranks on this machine, if a launcher has said.
    pub local_rank: Option<u32>,
    pub leader: Option<Address>,
    pub timeout: Duration,
}

impl RankOptions {
    pub fn new(given: &RankSettings) -> Result<Self> {
        Self::from_variables(given, &|name| std::env::var(name).ok().filter(|value| !value.trim().is_empty()))
    }

    /// Reads the flags, and then a launcher's variables. `--num-gpus 1`, or a count with a rank, ignores those.
    fn from_variables(given: &RankSettings, variable: &dyn Fn(&str) -> Option<String>) -> Result<Self> {
        let number = |name: &str, max: u32| {
            let parsed =
                variable(name).map(|text| text.trim().parse().ok().filter(|&number| number <= max).ok_or(text));
            parsed.transpose().map_err(|text| {
                let error = Error::bad_input(format!("{text:?} is not a whole number up to {max}")).at(name);
                error.remedy("unset it, or give --num-gpus 1")
            })
        };
        let is_settled = given.num_gpus == Some(1) || given.num_gpus.and(given.rank).is_some();
        let launcher = LAUNCHERS.iter().find(|[count, ..]| !is_settled && variable(count).is_some());
        let [size, rank, local_size, local_rank] =
            [0, 1, 2, 3].map(|index| launcher.map_or(Ok(None), |names| number(names[index], RANKS_MAX)));
        let (size, rank) = (size?, given.rank.or(rank?));
        let count = given.num_gpus.or(size).unwrap_or(1).max(1);
        if let Some((size, [name, ..])) = size.zip(launcher).filter(|(size, _)| *size != count) {
            let error =
                Error::bad_input(format!("it is {count}, and the launcher's {name} is {size}")).at("--num-gpus");
            return Err(error.remedy("leave the flag out"));
        }
        if let Some(rank) = rank.filter(|&rank| rank >= count) {
            let error =
                Error::bad_input(format!("ranks count from 0, so with --num-gpus {count} there is no rank {rank}"));
            return Err(error.at("--rank").remedy("give a lower one, or raise --num-gpus"));
        }
        if given.leader.is_some() && given.num_gpus.or(size).is_none() {
            return Err(Error::bad_input("one GPU needs no leader").at("--leader").remedy("add --num-gpus and --rank"));
        }
        let mut leader = given.leader.clone();
        if count > 1 && leader.is_none() {
            let host = variable("MASTER_ADDR").or((local_size? == Some(count)).then(|| "127.0.0.1".into()));
            let port = number("MASTER_PORT", u32::from(u16::MAX - 1))?.map_or(USUAL_PORT, |port| port as u16);
            // torchrun's own store is then listening on that port.
            let is_taken = variable("TORCHELASTIC_USE_AGENT_STORE").is_some_and(|value| value == "True");
            leader = host.map(|host| Address { host: host.trim().into(), port: port + u16::from(is_taken) });
        }
        let timeout = Duration::from_secs(given.rank_timeout.unwrap_or(USUAL_TIMEOUT_SECONDS).into());
        Ok(Self { count, rank, local_rank: local_rank?, leader, timeout })
    }

    pub fn ranks(&self) -> Ranks {
        Ranks { rank: self.rank.unwrap_or(LEADER), count: self.count }
    }

    pub fn local_rank(&self) -> u32 {
        self.local_rank.unwrap_or(self.ranks().rank)
    }

    /// Where the ranks meet. One rank alone has no meeting.
    pub fn meeting(&self) -> Result<Option<Meeting>> {
        if self.count == 1 {
            return Ok(None);
        }
        let (Some(_), Some(Address { host, port })) = (self.rank, &self.leader) else {
            let problem = format!("the same command must run once for each of the {} GPUs", self.count);
            let remedy =
                "give each its --rank, from 0 up, and all the same --leader HOST:PORT, which is rank 0's address";
            return Err(Error::bad_input(problem).at("--num-gpus").remedy(remedy));
        };
        let refuse = |problem: &str| {
            Error::bad_input(problem).at(format!("--leader {host}")).remedy("give rank 0's own address on the link")
        };
        let found = (&host[..], *port).to_socket_addrs().map_err(|error| refuse("it is not known").caused_by(error))?;
        let addresses = Vec::from_iter(found);
        if addresses.is_empty() || addresses.iter().any(|address| address.ip().to_canonical().is_unspecified()) {
            return Err(refuse("that would listen on every network"));
        }
        Ok(Some(Meeting { ranks: self.ranks(), addresses, timeout: self.timeout }))
    }

    /// The device that is asked for. Several ranks need GPUs.
    pub fn device(&self, run: &RunSettings) -> Result<DeviceChoice> {
        match (self.count, run.preferences.device.unwrap_or_default()) {
            (1, choice) => Ok(choice),
            (_, DeviceChoice::Cpu) => {
                Err(Error::bad_input("--device cpu uses no GPU").at("--num-gpus").remedy("leave one of them out"))
            }
            _ if run.plan.is_some() => Err(Error::bad_input("an envelope is planned for one GPU")
                .at("--plan")
                .remedy("leave it or --num-gpus out")),
            _ => Ok(DeviceChoice::Cuda),
        }
    }

    pub fn check_heads(&self, Model { transformer: dit, .. }: &Model) -> Result {
        if dit.rank_counts().any(|count| count == self.count) {
            return Ok(());
        }
        let problem =
            format!("the DiT's {} heads cannot be shared equally among {} GPUs", dit.num_attention_heads, self.count);
        let counts = Vec::from_iter(dit.rank_counts().map(|count| count.to_string())).join(", ");
        Err(Error::bad_input(problem).at("--num-gpus").remedy(format!("give one of {counts}")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::request::settings::{keys_of, parse};

    /// The count, the rank, the local rank and the leader.
    fn read(flags: &str, variables: &str) -> String {
        let words = Vec::from_iter(flags.split_whitespace().map(String::from));
        let given = parse::from_words(&words, &keys_of::<RankSettings>()).unwrap().run.ranks;
        let variable =
            |name: &str| variables.split(' ').find_map(|pair| Some(pair.strip_prefix(name)?.strip_prefix('=')?.into()));
        match RankOptions::from_variables(&given, &variable) {
            Ok(options) => {
                let leader = options.leader.as_ref().map(|leader| format!("{} {}", leader.host, leader.port));
                format!(
                    "{} {} {} {}",
                    options.count,
                    options.ranks().rank,
                    options.local_rank(),
                    leader.unwrap_or_default()
                )
            }
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn launchers_fill_in_what_the_flags_leave_out() {
        let torchrun = "WORLD_SIZE=2 RANK=1 LOCAL_RANK=0 LOCAL_WORLD_SIZE=1 MASTER_ADDR=spark MASTER_PORT=7000";
        let open_mpi = "OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_LOCAL_RANK=0";
        for (flags, variables, expected) in [
            ("", "", "1 0 0 "),
            ("", "RANK=3 MASTER_PORT=x", "1 0 0 "),
            ("--num-gpus=2 --rank=1 --leader=[fe80::1]:5", "", "2 1 1 fe80::1 5"),
            ("", torchrun, "2 1 0 spark 7000"),
            ("--num-gpus=2", &format!("{torchrun} TORCHELASTIC_USE_AGENT_STORE=True"), "2 1 0 spark 7001"),
            ("--num-gpus=1", torchrun, "1 0 0 "),
            ("--num-gpus=4 --rank=3", torchrun, "4 3 3 spark 7000"),
            ("--leader=a:9", open_mpi, "2 1 0 a 9"),
            ("", "PMI_SIZE=2 PMI_RANK=1 MPI_LOCALNRANKS=2 MPI_LOCALRANKID=1", "2 1 1 127.0.0.1 29500"),
        ] {
            assert_eq!(read(flags, variables), expected, "{flags} {variables}");
        }
        for (flags, variables, start) in [
            ("--num-gpus=4", torchrun, "--num-gpus: it is 4, and the launcher's WORLD_SIZE is 2"),
            ("", "WORLD_SIZE=two", "WORLD_SIZE: \"two\" is not"),
            ("--rank=1", "", "--rank: ranks count from 0"),
            ("--leader=a:9", "", "--leader: one GPU"),
        ] {
            assert!(read(flags, variables).starts_with(start), "{}", read(flags, variables));
        }
    }
}
