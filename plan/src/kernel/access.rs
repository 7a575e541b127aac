//! How a kernel uses an operand, from which the planner derives lifetimes.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
    /// Read, then overwritten in place.
    Update,
    /// The kernel may use it or not, and leaves nothing of use in it.
    Scratch,
}

impl Access {
    pub fn is_input(self) -> bool {
        matches!(self, Self::Read | Self::Update)
    }

    pub fn is_result(self) -> bool {
        matches!(self, Self::Write | Self::Update)
    }
}
