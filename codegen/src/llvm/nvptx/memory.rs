//! Loads and stores. They are written as PTX, since LLVM would make a branch of each mask.

use itertools::Itertools;
use opweld_ir::kernel::{Argument, Reg, Scalar, Ty};

use crate::llvm::spelling::type_name;
use crate::llvm::translate::Function;

/// How a vector is cut into accesses, and each access into registers.
struct Pieces {
    count: usize,
    words: usize,
    word: Scalar,
}

impl Pieces {
    fn all_words(&self) -> Ty {
        Ty { scalar: self.word, lanes: self.count * self.words }
    }

    /// PTX has no registers of one byte.
    fn register(&self) -> (&'static str, &'static str) {
        if self.word == Scalar::I32 { ("i32", "r") } else { ("i16", "h") }
    }

    fn suffix(&self) -> String {
        let vector = if self.words > 1 { format!(".v{}", self.words) } else { String::new() };
        format!("{vector}.u{}", 8 * self.word.bytes())
    }

    /// The first operands of the assembly, as one of its instruction's.
    fn list(&self) -> String {
        let list = (0..self.words).map(|word| format!("${word}")).join(", ");
        if self.words > 1 { format!("{{{list}}}") } else { list }
    }
}

/// One access: its operands and their constraints, and how the instruction refers to them.
struct Access {
    operands: Vec<String>,
    constraints: &'static str,
    guard: String,
    place: String,
}

impl Function<'_> {
    pub(super) fn gpu_load(&mut self, address: Reg, mask: Option<Reg>, ty: Ty) -> String {
        let pieces = self.pieces(address, mask, ty);
        let (register, letter) = pieces.register();
        let mut words = Vec::new();
        let space = match self.space(address) {
            "global" if self.facts.is_read_only(address) => "global.nc",
            space => space,
        };
        for piece in 0..pieces.count {
            let Access { operands, constraints, guard, place } =
                self.access(address, mask, &pieces, piece);
            let cleared = (0..pieces.words).filter(|_| mask.is_some());
            let clear =
                cleared.map(|word| format!("mov.b{} ${word}, 0; ", &register[1..])).join("");
            let text =
                format!("{clear}{guard}ld.{space}{} {}, {place};", pieces.suffix(), pieces.list());
            let constraints = format!("=&{letter},").repeat(pieces.words) + constraints;
            words.extend(self.ordered_assembly(
                (register, pieces.words),
                &text,
                &constraints,
                &operands,
            ));
        }
        if pieces.word == Scalar::I8 {
            words =
                words.iter().map(|word| self.value(format!("trunc i16 {word} to i8"))).collect();
        }
        let all = self.vector(pieces.word, &words);
        self.value(format!("bitcast {} {all} to {}", type_name(pieces.all_words()), type_name(ty)))
    }

    pub(super) fn gpu_store(&mut self, address: Reg, value: Reg, mask: Option<Reg>) {
        let pieces = self.pieces(address, mask, self.ty(value));
        if self.facts.origin(address) == Some(Argument::Fault) {
            // Whichever threads meet which faults, the same one is reported.
            let operands = [self.typed(address), self.typed(value)];
            self.ordered_assembly(("", 0), "red.global.max.u64 [$0], $1;", "l,l", &operands);
            return;
        }
        let (register, letter) = pieces.register();
        let ty = pieces.all_words();
        let all = self.value(format!("bitcast {} to {}", self.typed(value), type_name(ty)));
        for piece in 0..pieces.count {
            let Access { operands, constraints, guard, place } =
                self.access(address, mask, &pieces, piece);
            let word = |word| {
                let mut word = self.lane(ty, &all, piece * pieces.words + word);
                if pieces.word == Scalar::I8 {
                    word = self.value(format!("zext i8 {word} to i16"));
                }
                format!("{register} {word}")
            };
            let operands = (0..pieces.words).map(word).chain(operands).collect_vec();
            let space = self.space(address);
            let suffix = pieces.suffix();
            let text = format!("{guard}st.{space}{suffix} {place}, {};", pieces.list());
            let constraints = format!("{letter},").repeat(pieces.words) + constraints;
            self.ordered_assembly(("", 0), &text, &constraints, &operands);
        }
    }

    fn space(&self, address: Reg) -> &'static str {
        if self.facts.origin(address) == Some(Argument::Scratch) { "shared" } else { "global" }
    }

    fn pieces(&self, address: Reg, mask: Option<Reg>, Ty { scalar, lanes }: Ty) -> Pieces {
        let is_whole =
            self.ty(address).lanes == 1 && mask.is_none_or(|mask| self.facts.is_uniform(mask));
        let together = if is_whole { 1 << lanes.trailing_zeros() } else { 1 };
        // No instruction moves more than 16 bytes.
        let alignment = 1_usize << self.kernel.zeros[address.0].min(4);
        let bytes = alignment.clamp(scalar.bytes(), together * scalar.bytes());
        let word = Scalar::integer(bytes.min(4));
        Pieces { count: lanes * scalar.bytes() / bytes, words: bytes / word.bytes(), word }
    }

    /// Where lanes have addresses or masks of their own, a piece is a lane.
    fn access(&mut self, address: Reg, mask: Option<Reg>, pieces: &Pieces, piece: usize) -> Access {
        let first = pieces.words;
        let is_gather = self.ty(address).lanes > 1;
        let offset = if is_gather { 0 } else { piece * pieces.words * pieces.word.bytes() };
        let place =
            if offset == 0 { format!("[${first}]") } else { format!("[${first}+{offset}]") };
        let mut operands = vec![self.typed_lane(address, piece)];
        let Some(mask) = mask else {
            return Access { operands, constraints: "l", guard: String::new(), place };
        };
        operands.push(self.typed_lane(mask, if self.facts.is_uniform(mask) { 0 } else { piece }));
        Access { operands, constraints: "l,b", guard: format!("@${} ", first + 1), place }
    }
}
