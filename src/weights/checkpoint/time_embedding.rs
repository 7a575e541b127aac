//! Gives a pruned DiT the full time embedding back, for the LoRAs that read it.

use super::Checkpoint;
use super::component::OpenedComponent;
use crate::error::{Error, ErrorKind, Result};
use crate::events::WeightsEvent;
use crate::weights::adapters::lora::{OTHER_MODEL, PRUNED_REMEDY};
use crate::weights::adapters::time_fit::{TimeFit, wanted_widths};
use crate::weights::formats::catalog::Catalog;
use crate::weights::formats::tensor_names::TIME_EMBEDDER_TENSORS;
use crate::weights::options::Purpose;
use crate::weights::search::finder::{Finder, Location};
use crate::weights::search::time_embedder;
use h3run_plan::{Component, TIME_FIT, TimeCurve};

/// A table that leaves more of the embedding unexplained than this was not made from it.
const FIT_ERROR_MAX: f32 = 0.05;

impl Checkpoint {
    /// Makes the fit if any LoRA needs it. A plan fetches nothing for it, and is never run, so it may go without.
    pub(super) fn fit_time_embedding(&mut self, dit: Component, purpose: Purpose) -> Result {
        let (model, wanted) = (&self.config.model, wanted_widths(&self.config.model.variant));
        let (Some(&(_, first)), TimeCurve::Table { rank, .. }, Some(opened)) =
            (wanted.first(), model.variant.time_curve, self.component(dit))
        else {
            return Ok(());
        };
        let path_of = |lora: u32| self.loras[lora as usize].catalog.path();
        let embedder = match self.embedder_at_hand(dit) {
            None if purpose != Purpose::Plan => {
                Some(time_embedder::official(dit, &self.stores).map_err(|error| unfetched(error, &path_of(first)))?)
            }
            at_hand => at_hand,
        };
        let width = match &embedder {
            Some(embedder) => embedder.find(TIME_EMBEDDER_TENSORS[2])?.matrix_size()[0],
            None => model.transformer.time_embed_dim.into(),
        };
        if let Some(&(given, lora)) = wanted.iter().find(|(given, _)| u64::from(*given) != width) {
            let problem =
                format!("its AdaLN factors take {given} inputs, where this DiT has {rank} and an unpruned one {width}");
            return Err(Error::bad_file(&path_of(lora), problem).remedy(OTHER_MODEL));
        }

        let fit = match embedder {
            Some(embedder) => {
                let fit = TimeFit::new(&embedder, &opened.catalog.find("adaln_t_table")?.floats()?, rank as usize)?;
                if !(0.0..=FIT_ERROR_MAX).contains(&fit.error) {
                    let (source, percent) = (embedder.path(), 100.0 * fit.error);
                    let problem =
                        format!("its table fits the time embedding of {} only to {percent:.0} %", source.display());
                    return Err(Error::bad_file(&opened.catalog.path(), problem).remedy(PRUNED_REMEDY));
                }
                self.announcements
                    .push(WeightsEvent::TimeEmbeddingFitted { source: embedder.path(), error: fit.error });
                fit
            }
            None => TimeFit {
                weight: vec![0.0; width as usize * rank as usize],
                bias: vec![0.0; width as usize],
                error: 0.0,
            },
        };
        self.host_tensors.extend([(format!("{TIME_FIT}.weight"), fit.weight), (format!("{TIME_FIT}.bias"), fit.bias)]);
        (self.config.model.transformer.time_embed_dim, self.config.model.variant.has_time_fit) = (width as u32, true);
        Ok(())
    }

    /// The embedder of an unpruned DiT under `--model-path`, or else the copy in h3run's cache.
    fn embedder_at_hand(&self, dit: Component) -> Option<Catalog> {
        let finder = Finder { has_references: dit == Component::TransformerRef, stores: &self.stores };
        let of_base = self.base.get().and_then(|base| {
            let (location, _) = finder.within(base, dit).ok()?;
            if matches!(location, Location::Unfetched { .. }) {
                return None;
            }
            Some(OpenedComponent::open_shards(&location, dit).ok()?.catalog)
        });
        of_base.filter(time_embedder::is_in).or_else(|| time_embedder::cached(dit))
    }
}

fn unfetched(error: Error, lora: &std::path::Path) -> Error {
    if error.kind() == ErrorKind::Interrupted {
        return error;
    }
    let place = format!("{}: on a pruned DiT, its AdaLN factors need the official time embedder", lora.display());
    error.at(place).remedy(format!("run once with the Hub in reach, or {PRUNED_REMEDY}"))
}
