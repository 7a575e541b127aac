//! The kinds of step. A step holds all that was decided about it, so whoever performs it has nothing left to decide.

use super::program::ProgramSpec;
use super::segments::Piece;
use h3run_plan::Phase;
use std::ops::Range;

/// One step of a job. `take` indexes the job's takes, and `shot` and `scene` index the take that was last begun.
pub enum Step {
    /// Runs the text encoder and AdaLN once for all the shots, and leaves their results in the spool.
    EncodePrompts(ProgramSpec),
    /// Fits the table of colours for previews, unless the cache has one.
    FitColours(ProgramSpec),

    /// Settles the names of the take's files, and begins them. With `tags_each_shot`, their tags list every shot.
    BeginTake { take: usize, tags_each_shot: bool },
    /// Tells the user which shot comes next.
    AnnounceShot { shot: usize },
    /// Tells the user that a shot goes on from saved state.
    AnnounceResuming { shot: usize },
    /// Decodes a part of the latents that a shot is given, and leaves it in the spool, scaled to the phase's canvas.
    Rescale { shot: usize, phase: Phase, piece: Piece },
    /// Runs the VAEs' encoders on the clips and sounds that a shot starts from.
    EncodeMedia { shot: usize, phase: Phase, program: ProgramSpec },
    /// Runs the upscaler on the result of a shot's draft passes, or else on its source.
    Enlarge { shot: usize, program: ProgramSpec },
    /// Runs the sampler, and saves the shot's state after each pass. With `feeds_movie`, all else that the program
    /// makes goes to the take's files: the prompt's embeddings for a dump, and any frames and sound.
    Sample { shot: usize, phase: Phase, scene: usize, program: ProgramSpec, feeds_movie: bool },
    /// Appends a finished shot's latents to those of its scene.
    JoinShot { shot: usize, scene: usize },
    /// Puts the scenes' latents into those of the source, which from then on are the take's only scene.
    SpliceLatents,
    /// Writes a scene's file for `--save-latents`.
    SaveLatents { scene: usize },

    /// Copies the clip that the take continues into the MP4.
    CopyClip,
    /// Tells the movie where in the video the next decoded sound belongs.
    BeginScene { scene: usize },
    /// Decodes some of a scene's frames or some of its sound.
    Decode { scene: usize, piece: Piece },
    /// Writes an edited clip's frames, as far as those that have been decoded allow.
    SpliceFrames,
    /// Passes on these samples of the sound that was last decoded.
    KeepSound { samples: Range<usize> },
    /// Adds a scene's latents to the dump.
    DumpLatents { scene: usize },
    /// Lets the other ranks end, so that they need not wait while the leader finishes its last file.
    ReleaseFollowers,
    /// Gives the take's files their names, and then removes its shots' states unless they are to be kept.
    FinishTake { keeps_states: bool },
}

impl Step {
    /// The program that it runs in the arena, if it has one.
    pub fn program(&self) -> Option<&ProgramSpec> {
        match self {
            Self::EncodePrompts(program)
            | Self::FitColours(program)
            | Self::EncodeMedia { program, .. }
            | Self::Enlarge { program, .. }
            | Self::Sample { program, .. } => Some(program),
            Self::Rescale { piece, .. } | Self::Decode { piece, .. } => Some(&piece.program),
            Self::BeginTake { .. }
            | Self::AnnounceShot { .. }
            | Self::AnnounceResuming { .. }
            | Self::JoinShot { .. }
            | Self::SaveLatents { .. }
            | Self::SpliceLatents
            | Self::SpliceFrames
            | Self::CopyClip
            | Self::BeginScene { .. }
            | Self::KeepSound { .. }
            | Self::DumpLatents { .. }
            | Self::ReleaseFollowers
            | Self::FinishTake { .. } => None,
        }
    }

    /// The step's program, if it counts towards the estimate. `FitColours` does not, since it is usually cached.
    pub fn estimated_program(&self) -> Option<&ProgramSpec> {
        if let Self::FitColours(_) = self { None } else { self.program() }
    }
}
