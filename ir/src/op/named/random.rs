//! Counter-based random bits: SplitMix64, whose state after any number of steps is one product away.

use super::{Expansion, Result};
use crate::Binary::{Add, Div, Mul, Xor};
use crate::{Binary, Tensor, Value};

const STEP: u64 = 0x9e37_79b9_7f4a_7c15;
const ROUNDS: [(u32, u64); 2] = [(30, 0xbf58_476d_1ce4_e5b9), (27, 0x94d0_49bb_1331_11eb)];
const LAST_SHIFT: u32 = 31;

impl Expansion<'_> {
    pub(super) fn random_bits(&mut self, seed: Value, counter: Value) -> Result {
        let first = self.with_bits(Add, seed, STEP)?;
        let distance = self.with_bits(Mul, counter, STEP)?;
        let mut bits = self.apply(Add, [first, distance])?;
        for (shift, factor) in ROUNDS {
            bits = self.xor_shifted(bits, shift)?;
            bits = self.with_bits(Mul, bits, factor)?;
        }
        self.xor_shifted(bits, LAST_SHIFT)
    }

    fn xor_shifted(&mut self, x: Value, shift: u32) -> Result {
        let shifted = self.with_bits(Div, x, 1 << shift)?;
        self.apply(Xor, [x, shifted])
    }

    fn with_bits(&mut self, op: Binary, x: Value, bits: u64) -> Result {
        let bits = self.graph.constant(Tensor::new(&[], &[bits]).expect("it fills a scalar"));
        self.apply(op, [x, bits])
    }
}
