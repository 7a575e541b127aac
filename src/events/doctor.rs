//! Events from the doctor's longer checks, which say what they are working on.

pub enum DoctorEvent<'a> {
    CheckingRows {
        rows: u32,
    },
    /// `flags` are those with which a run would use these kernels.
    TimingKernels {
        flags: &'a str,
        has_lora: bool,
    },
    TimingEncoders {
        input: &'a str,
    },
}
