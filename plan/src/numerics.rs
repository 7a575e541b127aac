//! Everything that makes a run's result differ from that of the unquantised model with dense attention.
//!
//! One value gives both what the user is told and what goes into the fingerprint of saved state, so the two cannot
//! disagree. Its `Display` may be reworded freely. Its [tags](Numerics::tags) are part of released formats.

use crate::{
    DType, Device, MatmulPrecision, Modality, Outline, QuantFormat, ReplacementDecoder, Request, Shortcuts, Sol,
    SparseLayout, SparseTiling, Stage, StoredFormat, Target, TimeCurve, Variant,
};
use std::collections::BTreeSet;
use std::fmt;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Numerics(Vec<LossyStep>);

#[derive(Clone, Debug, PartialEq)]
enum LossyStep {
    /// Each is a format and the network that has it.
    QuantisedWeights(BTreeSet<String>),
    PrunedAdaLn,
    FittedAdaLnLora,
    QuantisedMatmuls {
        stage: Stage,
        dtype: DType,
    },
    Attention8Bit,
    SparseAttention {
        sparsity: f64,
    },
    SparseClips {
        kept_share: f64,
    },
    SolAttention {
        tau: f32,
        exact_passes: u32,
    },
    SkippedPasses {
        shortcuts: Shortcuts,
        skipped: u32,
        passes: u32,
    },
    DraftPasses(u32),
    LightDecoder,
    ReplacementDecoder(ReplacementDecoder),
    SourceInF16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Network {
    Dit,
    TextEncoder,
    VideoDecoder,
}

const INT8_DECODING: LossyStep = LossyStep::QuantisedMatmuls { stage: Stage::VideoDecode, dtype: DType::I8 };
/// How the tag of a [`ReplacementDecoder::Tiled`] begins.
const TILED_DECODER_TAG: &str = "replacement decoder";

/// The type in which an encoder works on what an edit starts from. `encoding` is the request of
/// [`Scope::Encode`](crate::Scope::Encode).
///
/// Kept rows go into the result as they are, and f16 would leave an error of about 1e-3 in them. But f32 takes about
/// four times as long. So it is only for rows that are kept in a run whose latents are otherwise exact.
pub(crate) fn source_dtype(variant: &Variant, target: Target, encoding: &Request, modality: Modality) -> DType {
    let has_lossy_weights = variant.time_curve != TimeCurve::Embedded
        || variant.sparsity.is_some()
        || variant.quantised.keys().any(|module| Network::of(module) != Network::VideoDecoder);
    let has_lossy_flags = !matches!(target.matmuls, MatmulPrecision::Auto | MatmulPrecision::Exact)
        || target.is_attention_8bit
        || target.sol.is_some()
        || encoding.schedule.skips_passes();
    let is_exact = encoding.conditions.keeps_rows[modality as usize] && !has_lossy_weights && !has_lossy_flags;
    if is_exact || target.device == Device::Cpu { DType::F32 } else { DType::F16 }
}

impl Numerics {
    pub fn new(variant: &Variant, target: Target, request: &Request, outline: &Outline) -> Self {
        let is_used = |module: &str| !(variant.has_light_decoder && Network::of(module) == Network::VideoDecoder);
        let used = variant.quantised.iter().filter(|(module, _)| is_used(module));
        let weights = BTreeSet::from_iter(used.map(|(module, stored)| {
            let is_rotated = stored.format == StoredFormat::Plain(QuantFormat::Int8) && stored.rotation > 1;
            format!(
                "{}{} in the {}",
                stored.format,
                if is_rotated { " ConvRot" } else { "" },
                Network::of(module).tag()
            )
        }));
        let mut steps = Vec::new();
        if !weights.is_empty() {
            steps.push(LossyStep::QuantisedWeights(weights));
        }
        if variant.time_curve != TimeCurve::Embedded {
            steps.push(LossyStep::PrunedAdaLn);
        }
        if variant.has_time_fit {
            steps.push(LossyStep::FittedAdaLnLora);
        }
        let matmuls = outline.quantised_matmuls.iter();
        steps.extend(matmuls.map(|&(stage, dtype)| LossyStep::QuantisedMatmuls { stage, dtype }));
        if target.is_attention_8bit {
            steps.push(LossyStep::Attention8Bit);
        }
        if let Some(sparsity) = variant.sparsity {
            steps.push(LossyStep::SparseAttention { sparsity });
            if let SparseLayout::Omni { clip_share } = variant.sparse_layout
                && SparseTiling::new(variant, request).regions.len() > 1
                && sparsity > 0.0
            {
                steps.push(LossyStep::SparseClips { kept_share: clip_share });
            }
        }
        let (shortcuts, passes) = (request.schedule.shortcuts(), request.schedule.passes());
        let (sol, skipped) = (Sol::used_by(variant, target, request), passes - request.schedule.full_passes());
        if let Some(Sol { tau, .. }) = sol {
            steps.push(LossyStep::SolAttention { tau, exact_passes: shortcuts.exact_passes });
        }
        if skipped > 0 {
            steps.push(LossyStep::SkippedPasses { shortcuts, skipped, passes });
        }
        if request.schedule.draft_passes() > 0 {
            steps.push(LossyStep::DraftPasses(request.schedule.draft_passes()));
        }
        steps.extend(LossyStep::other_decoder(variant));
        Self(steps)
    }

    /// For an edit, adds what the encoders do to its source. `encoding` is as for [`source_dtype`].
    pub fn add_encoding(&mut self, variant: &Variant, target: Target, encoding: &Request) {
        let rows = [encoding.conditions.footage_rows(), encoding.conditions.sound_rows()];
        let is_in_f16 =
            |modality| rows[modality as usize] > 0 && source_dtype(variant, target, encoding, modality) == DType::F16;
        if Modality::BOTH.into_iter().any(is_in_f16) {
            self.0.push(LossyStep::SourceInF16);
        }
    }

    /// The steps that are chosen again when saved latents are decoded.
    pub fn of_decoder(variant: &Variant, outline: &Outline) -> Self {
        let is_int8 = outline.quantised_matmuls.contains(&(Stage::VideoDecode, DType::I8));
        Self(is_int8.then_some(INT8_DECODING).into_iter().chain(LossyStep::other_decoder(variant)).collect())
    }

    /// Whether [`Self::of_decoder`] can have this tag.
    pub fn is_decoder_tag(tag: &str) -> bool {
        let fixed = [INT8_DECODING, LossyStep::LightDecoder, LossyStep::ReplacementDecoder(ReplacementDecoder::Sol)];
        fixed.iter().any(|step| step.tag() == tag) || tag.starts_with(TILED_DECODER_TAG)
    }

    /// A fixed name for each lossy step, for the MP4's tags and for fingerprints. Changing one would orphan the state
    /// that users have saved.
    pub fn tags(&self) -> Vec<String> {
        self.0.iter().map(LossyStep::tag).collect()
    }

    /// The tags that go into a fingerprint. How a source is encoded follows from the rest of the fingerprint.
    pub fn fingerprint_tags(&self) -> Vec<String> {
        self.0.iter().filter(|step| **step != LossyStep::SourceInF16).map(LossyStep::tag).collect()
    }
}

impl LossyStep {
    /// What decodes the video, unless the video VAE does.
    fn other_decoder(variant: &Variant) -> Option<Self> {
        if variant.has_light_decoder {
            return Some(Self::LightDecoder);
        }
        variant.replacement_decoder.map(Self::ReplacementDecoder)
    }

    fn tag(&self) -> String {
        match self {
            Self::QuantisedWeights(tags) => {
                format!("quantised weights ({})", Vec::from_iter(tags.iter().cloned()).join(", "))
            }
            Self::PrunedAdaLn => "pruned AdaLN".into(),
            Self::FittedAdaLnLora => "AdaLN LoRA fitted to the pruned DiT".into(),
            Self::QuantisedMatmuls { stage, dtype } => format!("{} products in {}", type_tag(*dtype), stage.name()),
            Self::Attention8Bit => "8-bit attention".into(),
            Self::SparseAttention { sparsity } => format!("sparse attention at {sparsity}"),
            Self::SparseClips { kept_share } => format!("attention to {kept_share} of each reference clip"),
            Self::SolAttention { tau, exact_passes } => format!("Sol-Attn at tau {tau} from pass {}", exact_passes + 1),
            Self::SkippedPasses { shortcuts: Shortcuts { exact_passes, full_every }, .. } => {
                format!("one full pass in {full_every} from pass {}", exact_passes + 1)
            }
            Self::DraftPasses(passes) => format!("half size up to pass {passes}"),
            Self::LightDecoder => "light decoder".into(),
            Self::ReplacementDecoder(ReplacementDecoder::Sol) => "Sol decoder".into(),
            Self::ReplacementDecoder(ReplacementDecoder::Tiled { layers }) => {
                format!("{TILED_DECODER_TAG} of depth {layers}")
            }
            Self::SourceInF16 => "the source encoded in f16".into(),
        }
    }
}

impl Network {
    fn of(module: &str) -> Self {
        match module.split('.').next() {
            Some("model") => Self::TextEncoder,
            Some("decoder") => Self::VideoDecoder,
            _ => Self::Dit,
        }
    }

    fn tag(self) -> &'static str {
        match self {
            Self::Dit => "DiT",
            Self::TextEncoder => "text encoder",
            Self::VideoDecoder => "video decoder",
        }
    }
}

fn type_tag(dtype: DType) -> &'static str {
    match dtype {
        DType::I8 => "int8",
        DType::F4 => "NVFP4",
        DType::F8 => "FP8",
        DType::F32 | DType::Bf16 | DType::F16 | DType::I32 | DType::U8 => unreachable!("{dtype:?} is not quantised"),
    }
}

impl fmt::Display for Numerics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let steps = Vec::from_iter(self.0.iter().map(|step| match step {
            LossyStep::QuantisedMatmuls { stage, dtype } => format!("{} matmuls in {stage}", type_tag(*dtype)),
            LossyStep::SkippedPasses { skipped, passes, .. } => format!("{skipped} of {passes} passes skipped"),
            LossyStep::LightDecoder | LossyStep::ReplacementDecoder(_) => format!("the {}", step.tag()),
            // The other tags read well as they are.
            step => step.tag(),
        }));
        if steps.is_empty() { f.write_str("exact") } else { write!(f, "lossy, with {}", steps.join("; ")) }
    }
}
