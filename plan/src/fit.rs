//! Whether a layout that was made for other programs serves this one too.
//!
//! This only chooses among layouts. The verifier still checks the chosen one, and a fault that it finds is a bug.

use crate::{Buffer, Bytes, Demand, Layout, Stage};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Misfit {
    #[error("the plan has no place for `{0}`")]
    Missing(String),
    #[error("`{name}` needs {needed}, and the plan gives it {capacity}")]
    TooSmall { name: String, needed: Bytes, capacity: Bytes },
    #[error("in {stage}, the plan has no room for `{name}` beside the other buffers that are in use")]
    Crowded { stage: Stage, name: String },
}

impl Demand {
    pub fn fits(&self, layout: &Layout) -> Result<(), Misfit> {
        let places = self.names.iter().zip(&self.capacities_bytes).map(|(name, &needed_bytes)| {
            let place = layout.buffers.iter().find(|buffer| buffer.name == *name);
            let place = place.ok_or_else(|| Misfit::Missing(name.clone()))?;
            if needed_bytes > place.capacity_bytes {
                let (needed, capacity) = (Bytes(needed_bytes), Bytes(place.capacity_bytes));
                return Err(Misfit::TooSmall { name: name.clone(), needed, capacity });
            }
            Ok(place)
        });
        let places: Vec<&Buffer> = places.collect::<Result<_, _>>()?;
        for &(stage, ref moments) in &self.stages {
            let peak_bytes = layout.stage(stage).ok_or_else(|| Misfit::Missing(stage.to_string()))?.peak_bytes;
            for moment in moments {
                let mut alive = Vec::from_iter(moment.iter().map(|&buffer| places[buffer]));
                alive.sort_by_key(|buffer| (buffer.offset_bytes, buffer.capacity_bytes));
                let limits_bytes = alive.iter().skip(1).map(|next| next.offset_bytes).chain([peak_bytes]);
                if let Some((buffer, _)) = alive.iter().zip(limits_bytes).find(|(b, limit)| b.end_bytes() > *limit) {
                    return Err(Misfit::Crowded { stage, name: buffer.name.to_string() });
                }
            }
        }
        Ok(())
    }
}
