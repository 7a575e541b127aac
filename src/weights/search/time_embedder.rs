//! Finds the official time embedder, or fetches it alone out of the shard that holds it: 63 MB of 5 GB.

use crate::error::{Error, Result};
use crate::events::{WeightsEvent, emit};
use crate::runtime::cache;
use crate::weights::components::{OFFICIAL_ID, folder_of};
use crate::weights::formats::catalog::Catalog;
use crate::weights::formats::header::{HEADER_BYTES_MAX, LENGTH_BYTES};
use crate::weights::formats::tensor_names::{QkvLayout, TIME_EMBEDDER_TENSORS};
use crate::weights::sources::hub::{RemoteRanges, Repo};
use crate::weights::sources::store::Store;
use crate::weights::sources::store_pool::StorePool;
use h3run_plan::Component;
use safetensors::tensor::{Metadata, TensorInfo, TensorView};
use std::path::PathBuf;

/// The limit for one tensor. The largest real one has 58 MB.
const TENSOR_BYTES_MAX: usize = 128 << 20;

pub fn is_in(catalog: &Catalog) -> bool {
    TIME_EMBEDDER_TENSORS.iter().all(|name| catalog.has_at_hand(name))
}

/// The copy that an earlier run fetched for this DiT, if it is sound.
pub fn cached(dit: Component) -> Option<Catalog> {
    let (store, file) = Store::beside(&cache_path(dit)?).ok()?;
    Some(Catalog::of_file(store, file, dit, QkvLayout::Stacked)).filter(is_in)
}

/// The embedder of the official release: in its shard if that is cached, and otherwise fetched into h3run's own cache.
pub fn official(dit: Component, stores: &StorePool) -> Result<Catalog> {
    let store = stores.open_on_hub(OFFICIAL_ID)?;
    let file = format!("{}/diffusion_pytorch_model.safetensors", folder_of(dit));
    let shards = Catalog::of_shards(store.clone(), file, dit, QkvLayout::Stacked)?;
    let (false, Some(repo)) = (is_in(&shards), store.repo()) else { return Ok(shards) };

    let path = cache_path(dit).ok_or_else(|| Error::failed("there is no home folder to keep it in"))?;
    emit(WeightsEvent::FetchingPinned { url: &format!("the time embedder of {OFFICIAL_ID}"), path: &path });
    let mut tensors = Vec::new();
    for name in TIME_EMBEDDER_TENSORS {
        tensors.push((name, fetch_tensor(repo, shards.file_of(name)?, name)?));
    }
    let views = tensors
        .iter()
        .map(|(name, (info, bytes))| Ok((*name, TensorView::new(info.dtype, info.shape.clone(), bytes)?)));
    let bytes = views.collect::<Result<Vec<_>, _>>().and_then(|views| safetensors::serialize(views, None));
    let unwritten = || Error::failed("cannot write it").at(path.display());
    cache::write(&path, &bytes.map_err(Error::failed)?).map_err(|error| unwritten().caused_by(error))?;
    cached(dit).ok_or_else(unwritten)
}

fn cache_path(dit: Component) -> Option<PathBuf> {
    cache::path(&format!("time_embedders/{}.safetensors", folder_of(dit)))
}

fn fetch_tensor(repo: &Repo, shard: &str, name: &str) -> Result<(TensorInfo, Vec<u8>)> {
    let damaged = || Error::failed(format!("what arrived as {shard} is not a safetensors file that holds `{name}`"));
    let remote = RemoteRanges::open(repo, shard)?;
    let header_bytes = u64::from_le_bytes(remote.read(0..LENGTH_BYTES)?.try_into().map_err(|_| damaged())?);
    if header_bytes > HEADER_BYTES_MAX {
        return Err(damaged());
    }
    let data_offset_bytes = LENGTH_BYTES + header_bytes;
    let header: Metadata =
        serde_json::from_slice(&remote.read(LENGTH_BYTES..data_offset_bytes)?).map_err(|_| damaged())?;
    let info = header
        .info(name)
        .filter(|info| info.data_offsets.1 - info.data_offsets.0 <= TENSOR_BYTES_MAX)
        .ok_or_else(damaged)?;
    let [start, end] =
        [info.data_offsets.0, info.data_offsets.1].map(|offset| data_offset_bytes.saturating_add(offset as u64));
    Ok((info.clone(), remote.read(start..end)?))
}
