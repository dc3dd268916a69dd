//! What the emulator reports instead of a result.

use std::fmt::Display;

pub type Result<T> = std::result::Result<T, Fault>;

/// Something that a correct program never does.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{cause}: {message}")]
pub struct Fault {
    pub cause: Cause,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Cause {
    #[error("malformed PTX")]
    Malformed,
    #[error("unknown instruction")]
    UnknownInstruction,
    #[error("PTX too new for the driver")]
    Version,
    #[error("wrong architecture")]
    Architecture,
    #[error("bad launch")]
    BadLaunch,
    #[error("out of memory")]
    OutOfMemory,
    #[error("out of bounds")]
    OutOfBounds,
    #[error("misaligned access")]
    Misaligned,
    #[error("uninitialised read")]
    Uninitialised,
    #[error("race")]
    Race,
    #[error("divergence")]
    Divergence,
    #[error("deadlock")]
    Deadlock,
    #[error("undefined behaviour")]
    Undefined,
    #[error("trap")]
    Trap,
    #[error("runaway kernel")]
    Runaway,
}

impl Fault {
    pub(crate) fn at(self, place: impl Display) -> Self {
        Self { message: format!("{}\n  in {place}", self.message), ..self }
    }
}

macro_rules! fault {
    ($cause:ident, $($message:tt)+) => {
        $crate::Fault { cause: $crate::Cause::$cause, message: format!($($message)+) }
    };
}

macro_rules! ensure {
    ($condition:expr, $($fault:tt)+) => {
        if !$condition {
            return Err($crate::fault::fault!($($fault)+));
        }
    };
}

pub(crate) use {ensure, fault};
