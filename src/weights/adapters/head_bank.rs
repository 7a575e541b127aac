//! The output heads that an Acc LoRA brings: whole, as Alibaba publishes them, or as factors, as in Kijai's copies.

use super::lora::LoraFile;
use crate::error::{Error, Result};
use crate::weights::formats::output_heads;
use h3run_plan::{DitDims, HEAD_BIAS_OFFSETS, HEAD_MODULES, HeadForm, OutputHeads};

const WHOLE_ROLES: [&str; 2] = ["weight", "bias"];
const FACTOR_ROLES: [&str; 8] = ["up", "down", "shape", "alpha", "bias.up", "bias.down", "bias.shape", "bias.alpha"];

pub struct HeadBank {
    pub heads: OutputHeads,
    /// The tensors that the host has computed for them, by name.
    pub computed: Vec<(String, Vec<f32>)>,
}

impl LoraFile {
    /// Checks the `count` heads that the LoRA brings, as the run's LoRA number `index`.
    pub fn head_bank(&self, index: u32, count: u32, dims: &DitDims) -> Result<HeadBank> {
        if self.strength != 1.0 {
            let problem = format!("its {count} output heads replace the DiT's, which cannot be done in part");
            return Err(Error::bad_file(&self.catalog.path(), problem).remedy("use a strength of 1"));
        }
        let is_whole = self.catalog.has("proj_out.weight")?;
        let roles: &[&str] = if is_whole { &WHOLE_ROLES } else { &FACTOR_ROLES };
        for name in self.catalog.entries()?.keys().filter(|name| output_heads::is_of_head(name)) {
            if !name.split_once('.').is_some_and(|(_, role)| roles.contains(&role)) {
                return Err(self
                    .refusal(name, "does not go with the form of its output heads")
                    .remedy("use the published file"));
            }
        }
        let all_rows = [dims.patch_width(), dims.audio_in_channels].map(|channels| count * channels);
        if is_whole {
            // Their shapes are checked when they are located.
            for module in HEAD_MODULES {
                for role in WHOLE_ROLES {
                    self.require(&format!("{module}.{role}"), count)?;
                }
            }
            let form = output_heads::form_of(&self.catalog.find("proj_out.weight")?, count);
            return Ok(HeadBank { heads: OutputHeads { count, form }, computed: Vec::new() });
        }

        let (mut ranks, mut scales, mut computed) = ([0; 2], [0.0; 2], Vec::new());
        for (modality, (module, rows)) in HEAD_MODULES.into_iter().zip(all_rows).enumerate() {
            let (rank, scale) = self.padding_factors(module, &[rows, dims.hidden_size], count)?;
            (ranks[modality], scales[modality]) = (rank, scale / self.load_factor(&format!("{module}.down"))?);

            let bias = format!("{module}.bias");
            let (rank, scale) = self.padding_factors(&bias, &[rows], count)?;
            let [up, down] = ["up", "down"].map(|role| self.catalog.find(&format!("{bias}.{role}"))?.floats());
            let down = down?;
            let offset_of = |row: &[f32]| scale * row.iter().zip(&down).map(|(up, down)| up * down).sum::<f32>();
            computed
                .push((format!("{module}.{HEAD_BIAS_OFFSETS}"), up?.chunks(rank as usize).map(offset_of).collect()));
        }
        Ok(HeadBank { heads: OutputHeads { count, form: HeadForm::Factors { lora: index, ranks, scales } }, computed })
    }

    /// The number of passes that its metadata asks for.
    pub fn passes_of_heads(&self, count: u32) -> Result<Option<u32>> {
        let per_pass = self.catalog.header(0)?.metadata("pdd_block_size").and_then(|text| text.trim().parse().ok());
        Ok(per_pass.filter(|&per_pass| count.is_multiple_of(per_pass)).map(|per_pass| count / per_pass))
    }

    /// Checks the factors that are added to a tensor once it is padded to `shape`. Returns their rank and their scale.
    fn padding_factors(&self, module: &str, shape: &[u32], count: u32) -> Result<(u32, f32)> {
        let [up, down, padded] = ["up", "down", "shape"].map(|role| format!("{module}.{role}"));
        self.require(&up, count)?;
        let rank = self.checked_rank(&up, self.partner(&up, &down)?[0])?;
        self.expect(&up, &[shape[0], rank])?;
        self.expect(&down, &[rank, shape.get(1).copied().unwrap_or(1)])?;
        if self.catalog.has(&padded)?
            && !self.catalog.find(&padded)?.floats()?.into_iter().eq(shape.iter().map(|&size| size as f32))
        {
            return Err(self
                .refusal(&padded, format!("is not the shape of its factors, {shape:?}"))
                .remedy("download the file again"));
        }
        Ok((rank, self.declared.of_module(&self.catalog, &up, Some(rank), self.alpha_of(module)?)?))
    }

    fn require(&self, name: &str, count: u32) -> Result {
        if self.catalog.has(name)? {
            return Ok(());
        }
        let problem = format!("it brings {count} output heads, and lacks their `{name}`");
        Err(Error::bad_file(&self.catalog.path(), problem).remedy("download the file again"))
    }
}
