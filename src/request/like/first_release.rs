//! The tags of the first release, which hold a request's results and not its flags. The flags are worked back from
//! those, as far as they can be.

use h3run_plan::Schedule;
use serde::Deserialize;
use serde_json::Value;

/// The tags round each sigma to six decimals.
const SIGMA_ERROR_MAX: f64 = 1.5e-6;
/// The video shifts of the published models. Uneven timesteps can be recovered only for these.
const USUAL_SHIFTS: [f64; 3] = [12.0, 10.0, 6.0];

#[derive(Deserialize)]
struct Settings {
    seed: u64,
    width: u32,
    height: u32,
    num_frames: u32,
    video_sigmas: Vec<f64>,
    audio_sigmas: Vec<f64>,
    #[serde(default)]
    loras: Vec<String>,
    #[serde(default)]
    lora_strengths: Vec<f32>,
    #[serde(default)]
    lossy: Vec<String>,
}

/// The run's flags and the shot's, or `None` if the tags are not those of a whole request.
pub fn flags(json: &str) -> Option<(Vec<String>, Vec<String>)> {
    let (settings, all): (Settings, Value) = (serde_json::from_str(json).ok()?, serde_json::from_str(json).ok()?);
    let Settings { seed, width, height, num_frames, .. } = settings;
    let named = |(key, flag): (&str, &str)| Some(format!("--{flag}={}", all[key].as_str()?));
    let parts = [("model", "model-path"), ("transformer", "transformer"), ("text_encoder", "text-encoder")];
    let mut of_run =
        Vec::from_iter(parts.into_iter().chain([("vae", "vae"), ("audio_vae", "audio-vae")]).filter_map(named));
    of_run.extend(settings.loras.iter().enumerate().map(|(index, name)| {
        format!("--lora={name}{}", settings.lora_strengths.get(index).map(|own| format!(":{own}")).unwrap_or_default())
    }));
    of_run.extend(settings.lossy.iter().filter_map(|tag| match tag.as_str() {
        "int8 products in denoise" => Some("--linear=int8".into()),
        "FP8 products in denoise" => Some("--linear=fp8".into()),
        "8-bit attention" => Some("--attention=8bit".into()),
        tag => Some(format!("--vsa-sparsity={}", tag.strip_prefix("sparse attention at ")?)),
    }));
    let mut of_shot = schedule_flags([&settings.video_sigmas, &settings.audio_sigmas])?;
    of_shot.extend([format!("--seed={seed}"), format!("--width={width}"), format!("--height={height}")]);
    of_shot.extend([format!("--num-frames={num_frames}")].into_iter().chain(named(("sampler", "sampler"))));
    Some((of_run, of_shot))
}

fn schedule_flags(sigmas: [&[f64]; 2]) -> Option<Vec<String>> {
    let passes = sigmas[0].len().checked_sub(1).filter(|&passes| passes > 0 && sigmas[1].len() == passes + 1)?;
    // In odds, a shift is a plain factor: sigma / (1 - sigma) = shift * position / (1 - position).
    let odds = |value: f64| value / (1.0 - value);
    let round = |value: f64| (value * 1e3).round() / 1e3;
    let shifts_at = |position: f64| sigmas.map(|sigmas| round(odds(sigmas[passes - 1]) / odds(position)));
    let flags = |length: String, [video, audio]: [f64; 2]| {
        vec![length, format!("--video-shift={video}"), format!("--audio-shift={audio}")]
    };
    if sigmas[0] == [1.0, 0.0] {
        return Some(vec!["--passes=1".into()]);
    }
    let shifts = shifts_at(1.0 / passes as f64);
    let is_close =
        |own: &[f32], tagged: &[f64]| own.iter().zip(tagged).all(|(&a, b)| (f64::from(a) - b).abs() < SIGMA_ERROR_MAX);
    let even = Schedule::even(passes as u32, shifts).ok();
    if even.is_some_and(|even| is_close(even.video_sigmas(), sigmas[0]) && is_close(even.audio_sigmas(), sigmas[1])) {
        return Some(flags(format!("--passes={passes}"), shifts));
    }
    let timesteps =
        |shift: f64| sigmas[0][..passes].iter().map(move |sigma| 1e3 * sigma / (shift - (shift - 1.0) * sigma));
    let whole = USUAL_SHIFTS.into_iter().find(|&shift| timesteps(shift).all(|step| (step - step.round()).abs() < 0.02));
    let timesteps = Vec::from_iter(
        timesteps(whole.unwrap_or(USUAL_SHIFTS[0])).map(|step| if whole.is_some() { step.round() } else { step }),
    );
    let list = Vec::from_iter(timesteps.iter().map(f64::to_string)).join(",");
    Some(flags(format!("--timesteps={list}"), shifts_at(timesteps[passes - 1] / 1e3)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_schedule_is_found_again_from_its_rounded_sigmas() {
        let flags = |schedule: Schedule| {
            let rounded = |sigmas: &[f32]| Vec::from_iter(sigmas.iter().map(|&s| (f64::from(s) * 1e6).round() / 1e6));
            schedule_flags([&rounded(schedule.video_sigmas()), &rounded(schedule.audio_sigmas())]).unwrap().join(" ")
        };
        assert_eq!(flags(Schedule::even(49, [12.0, 3.0]).unwrap()), "--passes=49 --video-shift=12 --audio-shift=3");
        assert_eq!(flags(Schedule::even(2, [4.5, 1.25]).unwrap()), "--passes=2 --video-shift=4.5 --audio-shift=1.25");
        assert_eq!(flags(Schedule::even(1, [12.0, 3.0]).unwrap()), "--passes=1");
        let uneven = Schedule::at(&[0.999, 0.749, 0.5, 0.25], [10.0, 3.0]).unwrap();
        assert_eq!(flags(uneven), "--timesteps=999,749,500,250 --video-shift=10 --audio-shift=3");
    }
}
