//! What a loose weight file is, going by its tensors, so that the right one of several is taken or offered.

use crate::error::Result;
use crate::weights::formats::catalog::Catalog;
use crate::weights::formats::tensor_names::{FIRST_GATE, QkvLayout};
use crate::weights::formats::{output_heads, quantised};
use crate::weights::sources::store::Store;
use h3run_plan::{Bytes, Component, Model};
use std::collections::BTreeSet;
use std::path::Path;

/// A DiT that was trained for one kind of request, whatever its file is called.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum FastDit {
    /// For text and keyframes.
    FastH3,
    /// For references.
    Omni,
}

pub fn catalog_of(path: &Path, component: Component) -> Result<Catalog> {
    let (store, file) = Store::beside(path)?;
    Ok(Catalog::of_file(store, file, component, QkvLayout::Stacked))
}

/// Both have gates for sparse attention, and only Omni has several output heads.
pub fn fast_dit(path: &Path) -> Option<FastDit> {
    let catalog = catalog_of(path, Component::Transformer).ok()?;
    catalog.find(FIRST_GATE).ok()?;
    let head = catalog.find("proj_out.weight").ok()?;
    let heads = output_heads::count_in(&head.info.shape, Model::official().transformer.patch_width());
    Some(if heads.is_some() { FastDit::Omni } else { FastDit::FastH3 })
}

/// A few words by which a user can choose among files, such as "pruned, Q4_K and Q6_K, 10.6 GiB".
pub fn describe(path: &Path, component: Component) -> String {
    let mut words = Vec::new();
    words.extend(fast_dit(path).map(|dit| if dit == FastDit::Omni { "FastH3 Omni" } else { "FastH3" }.to_string()));
    if let Ok(catalog) = catalog_of(path, component) {
        if catalog.has("adaln_t_table").unwrap_or(false) {
            words.push("pruned".into());
        }
        words.push(match quantised::read(&catalog, &mut Vec::new()) {
            Ok(layers) if layers.is_empty() => "unquantised".into(),
            Ok(layers) => {
                Vec::from_iter(BTreeSet::from_iter(layers.values().map(|layer| layer.format.to_string()))).join(" and ")
            }
            Err(_) => "in a format that h3run refuses".into(),
        });
        words.extend(catalog.stored_bytes().map(|bytes| Bytes(bytes).to_string()));
    }
    words.join(", ")
}
