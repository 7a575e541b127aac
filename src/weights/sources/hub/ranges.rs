//! Fetches parts of a large file, for the few tensors that are needed from it. They do not enter the Hub's cache, and
//! the file's hash cannot vouch for them.

use super::client::RemoteFile;
use super::names::RepoPath;
use super::repo::Repo;
use super::transport::Failure;
use super::wait::never_stop;
use crate::error::{Error, Result};
use std::io::{self, Read};
use std::ops::Range;

const RETRIES: u32 = 4;

pub struct RemoteRanges<'a> {
    repo: &'a Repo,
    remote: RemoteFile,
}

impl<'a> RemoteRanges<'a> {
    pub fn open(repo: &'a Repo, file: &str) -> Result<Self> {
        let remote = repo.describe(&RepoPath::parse(file)?, &never_stop())?;
        let remote =
            remote.ok_or_else(|| Error::bad_input(format!("{} has no file {file}", repo.client.model_page())))?;
        Ok(Self { repo, remote })
    }

    /// Asks for the file from the range's start on, and hangs up at its end.
    pub fn read(&self, range_bytes: Range<u64>) -> Result<Vec<u8>> {
        let (client, stop) = (&self.repo.client, never_stop());
        let broke_off = |error: io::Error| Failure::Transient(format!("{} broke off: {error}", self.remote.path));
        client.retry(RETRIES, &stop, || {
            let (start_byte, body) = client.get(&self.remote, range_bytes.start, &stop)?;
            let mut reader = body.into_reader();
            // A server may send more than was asked for.
            io::copy(&mut reader.by_ref().take(range_bytes.start - start_byte), &mut io::sink()).map_err(broke_off)?;
            let mut bytes = vec![0; (range_bytes.end - range_bytes.start) as usize];
            reader.read_exact(&mut bytes).map_err(broke_off)?;
            Ok(bytes)
        })
    }
}
