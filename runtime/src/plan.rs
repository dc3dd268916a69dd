//! The launch plan: what the compiler tells the runtime. An artifact stores it as JSON, so a change
//! here is a change of the artifact format.

use opweld_ir::{Bindings, DType, RunError, Signature, Size};
use serde::{Deserialize, Serialize};

use crate::Target;

/// The symbol for the number of threads, which may decide how work is cut but never its result.
pub const THREADS: &str = "opweld.threads";

/// The symbol for the bytes of a core's second-level cache, of which the same is true.
pub const PRIVATE_CACHE: &str = "opweld.cache";

/// The symbol for a launch's [phase](Launch::phase), or zero.
pub const PHASE: &str = "opweld.phase";

/// The symbol that is 1 in a call whose outputs are not all aligned, and otherwise 0. A CPU's
/// kernels stream large results in whole vectors only if they are.
pub const UNALIGNED: &str = "opweld.unaligned";

/// The symbol for how many calls the module has had before this one.
pub const CALL_NUMBER: &str = "opweld.call";

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Manifest {
    pub name: String,
    pub signature: Signature,
    pub programs: Vec<Program>,
    /// In place of programs, if the graph has control flow or sizes that depend on data.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub flow: Option<Flow>,
    /// If there is any, the rest is of one step of a session, whose ports include its buffers.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub state: Option<Box<State>>,
}

/// What a session keeps from call to call.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct State {
    /// The step's other ports, in their order, which are what a caller sees.
    pub signature: Signature,
    pub slots: Vec<Slot>,
}

/// An input of the step, and the output that is its next value.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Slot {
    pub input: usize,
    pub output: usize,
    pub keeping: Keeping,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Keeping {
    /// Each step makes it anew.
    Replaced,
    /// A step changes a part of it, in place.
    Updated,
    /// Likewise, and it has spare capacity, which holds zeros.
    Grown(Growth),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Growth {
    pub axis: usize,
    /// An input of the type `u8[length, 0]`, which tells the step how much is in use.
    pub length_input: usize,
    /// How much is after the step.
    pub after: Size,
}

impl Slot {
    pub fn growth(&self) -> Option<&Growth> {
        if let Keeping::Grown(growth) = &self.keeping { Some(growth) } else { None }
    }
}

impl Manifest {
    pub fn new(name: &str, signature: Signature, programs: Vec<Program>) -> Self {
        Self { name: name.into(), signature, programs, flow: None, state: None }
    }
}

/// A graph that is cut into parts, each compiled by itself, and the steps that join them. It is the
/// same for every target.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Flow {
    pub parts: Vec<Manifest>,
    pub main: Routine,
}

/// What stands for a graph or a region.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Routine {
    Part(usize),
    /// Its values are numbered in order: the inputs, and then one for each step.
    Steps {
        signature: Signature,
        steps: Vec<Step>,
        outputs: Vec<usize>,
    },
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Step {
    pub name: String,
    pub action: Action,
    pub operands: Vec<usize>,
    /// The sizes that it binds or checks: those of its value, or the one that a number is bound to.
    pub sizes: Vec<Size>,
}

/// Those that run routines mean what the graph's ops of the same names do.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    /// A value without elements, which passes its sizes to a routine.
    Empty(DType),
    /// Binds the number that its operand holds.
    BindSize,
    /// Binds a number that follows from other sizes.
    DefineSize(Size),
    Call(Routine),
    If(Routine, Routine),
    Loop(Loop),
    /// A further result of the last step that ran a routine.
    ResultOf(usize),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Loop {
    /// Its place among the flow's loops.
    pub number: usize,
    pub body: Routine,
    pub trips: Option<Size>,
    pub carried: usize,
    pub conditional: bool,
}

/// The plan for one target.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Program {
    pub target: Target,
    /// The blob that holds the linked code, or the text of a PTX module.
    pub code: usize,
    /// The sizes that every kernel is given, in order.
    pub symbols: Vec<String>,
    /// Names for parts of the sizes below. Each may use those before it. Version 1 has none.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub definitions: Vec<(String, Size)>,
    /// The size of each intermediate, in bytes.
    pub temporaries: Vec<Size>,
    pub launches: Vec<Launch>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fallback: Option<Box<Fallback>>,
}

/// The plan for the calls that break what a program assumes: that no symbolic size stretches.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Fallback {
    /// A call takes it unless all of these are zero.
    pub unless_zero: Vec<Size>,
    pub program: Program,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Launch {
    pub name: String,
    pub kind: String,
    /// Where the kernel starts in the code. In PTX, that is where its name stands.
    pub entry: usize,
    pub buffers: Vec<Place>,
    /// How many independent pieces of work there are.
    pub tiles: Size,
    /// The bytes that each thread needs to itself, or the shared memory of each block on a GPU.
    pub scratch: Size,
    pub flops: Size,
    /// The flops that would take as long, by the compiler's cost model. Version 1 has none.
    #[serde(default)]
    pub cost: Option<Size>,
    /// The bytes of the operands and results.
    pub traffic: Size,
    /// The faults that the kernel can report, which it numbers from one.
    pub checks: Vec<Check>,
    /// An operand and a result, by their positions in `buffers`, that may be the same memory.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub in_place: Option<[usize; 2]>,
    /// The operands, by their positions, of which each element is read once, before any result is stored
    /// in that place. A result of the same size may lie on one.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub overwritable: Vec<usize>,
    /// Whether all that it does is to copy that operand to that result.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub only_copies: bool,
    /// The threads in each block, on a GPU.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub threads: Option<u32>,
    /// Whether it is reported as the launch before it, whose work it does for other sizes, or finishes.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_variant: bool,
    /// On a CPU, which part of its work a kernel that several launches share is to do.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub phase: Option<i64>,
    /// On a GPU, present if a block stays to take tile after tile: the blocks in a cluster. The launch
    /// then has no more blocks than the GPU has multiprocessors.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub persistent_cluster: Option<u32>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tensor_maps: Vec<TensorMap>,
}

/// How a GPU's tensor memory accelerator is to see a buffer: as matrices, which it reads in swizzled
/// boxes of one band by some lines. It holds the buffer's address, so it is made at each launch.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct TensorMap {
    /// A position in the launch's buffers.
    pub buffer: usize,
    pub element_bytes: u32,
    /// The elements in a line, the lines in a matrix, and the places where a matrix may start.
    pub extents: [Size; 3],
    /// The bytes from one line to the next, and from one such place to the next.
    pub strides: [Size; 2],
    pub box_lines: u32,
}

/// An op that can fail a call, by the name of its node.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Check {
    /// A gather or a scatter. A signed index may count from the end of its axis.
    Index { node: String, is_signed: bool },
    /// An integer division or remainder.
    Divisor { node: String },
    /// A gather or a scatter in version 1, whose kernels do not report the index.
    #[serde(untagged)]
    UnreportedIndex(String, Size),
}

impl Launch {
    /// How many fault words the kernel writes: the number of a check, and for each check an
    /// index and its bound.
    pub(crate) fn fault_words(&self) -> usize {
        if self.checks.is_empty() { 0 } else { 1 + 2 * self.checks.len() }
    }

    /// The error that the kernel's fault words stand for, if any.
    pub(crate) fn check(
        &self,
        word: impl Fn(usize) -> u64,
        bindings: &Bindings,
    ) -> Result<(), RunError> {
        if self.checks.is_empty() {
            return Ok(());
        }
        let number = word(0) as usize;
        let (node, index, len, is_signed) = match self.checks.get(number.wrapping_sub(1)) {
            None => return Ok(()),
            Some(Check::Divisor { node }) => return Err(RunError::division(node)),
            Some(Check::Index { node, is_signed }) => {
                (node, Some(word(2 * number - 1) as i64), word(2 * number) as i64, *is_signed)
            }
            Some(Check::UnreportedIndex(node, len)) => (node, None, bindings.value(len)?, true),
        };
        Err(RunError::index(node, index, if is_signed { -len..len } else { 0..len }))
    }
}

/// Where a buffer is, by its position among the inputs, the outputs, the blobs or the temporaries.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Place {
    Input(usize),
    Output(usize),
    Blob(usize),
    Temporary(usize),
}
