//! Turns a fused group into kernels. Each skeleton is a loop nest that is generic over what it
//! loads and stores: [`emit::point`] supplies any value of the group at any index.

mod cpu;
mod emit;
mod gpu;
mod groups;
mod knobs;
mod lower;

use opweld_ir::kernel::Kernel;
use opweld_ir::{Graph, GraphError, Op, Size, Value};
use opweld_runtime::plan::TensorMap;

pub(crate) use cpu::Panels;
pub(crate) use emit::checks::checks;
pub(crate) use emit::scatter::updated_operand;
pub(crate) use gpu::expand_unserved_attention;
pub(crate) use groups::Scheduled;
pub(crate) use knobs::{Choice, Knob};

use crate::analysis::exact::Exact;
use crate::fuse::Frame;
use crate::target::Machine;
use knobs::Knobs;

/// The kinds of launch.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Skeleton {
    Map,
    Row,
    Column,
    Stencil,
    Scan,
    Scatter,
    Argsort,
    Contraction,
    Attention,
    /// Lays out the right operand of the contraction that follows it.
    Pack,
    /// Takes patches into one of Winograd's forms for the contraction after it, or back from the one before.
    Transform,
    /// Adds up the parts of the contraction or attention before it, and runs its epilogue.
    Merge,
    /// Reduces parts of a few long rows, for the launch after it.
    Partial,
    /// Orders the indices of the scatter after it.
    Sort,
    /// Gives the result of the scatter after it its first values.
    Copy,
}

impl Skeleton {
    pub fn name(self) -> &'static str {
        match self {
            Self::Map => "map",
            Self::Row => "row",
            Self::Column => "column",
            Self::Stencil => "stencil",
            Self::Scan => "scan",
            Self::Scatter => "scatter",
            Self::Argsort => "argsort",
            Self::Contraction => "contraction",
            Self::Attention => "attention",
            Self::Pack => "pack",
            Self::Transform => "transform",
            Self::Merge => "merge",
            Self::Partial => "partial",
            Self::Sort => "sort",
            Self::Copy => "copy",
        }
    }

    /// Whether it only prepares or finishes another launch's work.
    pub fn is_auxiliary(self) -> bool {
        matches!(
            self,
            Self::Pack | Self::Transform | Self::Merge | Self::Partial | Self::Sort | Self::Copy
        )
    }
}

/// What the options let a GPU's schedules do to the last bits of a result.
#[derive(Debug, Clone, Copy)]
pub(crate) struct FastMath {
    /// If every attention has a policy, the significant bits that its weights may be rounded to.
    pub weight_digits: Option<u32>,
    /// Whether vectors may be aligned to memory and not to an odd row. That reorders the row's
    /// sums, which unfused must be those of a kernel that also quantises.
    pub shifts_rows: bool,
}

/// What a skeleton is given.
#[derive(Clone, Copy)]
pub(crate) struct Task<'a> {
    pub body: &'a Graph,
    /// For each input of the body, whether its data is known now.
    pub constants: &'a [bool],
    /// For a convolution, or any product on a GPU, the formats that hold each input.
    pub exact: &'a [Exact],
    pub machine: &'a Machine,
    pub fast_math: FastMath,
    /// The sizes that kernels are passed.
    pub symbols: &'a [String],
    pub knobs: &'a Knobs,
}

/// The launches that compute a group. They take its operands, then its results, then `panels`,
/// and then any memory that they share.
pub(crate) struct Schedule {
    pub stages: Vec<Stage>,
    pub panels: Option<PanelSource>,
}

pub(crate) enum PanelSource {
    /// These operands, packed at compile time.
    Constant(Vec<usize>, Panels),
    /// A temporary of so many bytes.
    Temporary(Size),
}

#[derive(Clone)]
pub(crate) struct Stage {
    pub skeleton: Skeleton,
    pub kernel: Kernel,
    pub tiles: Size,
    pub scratch: Size,
    /// Unless it is zero, the kernel is that of the schedule's contraction, and is told this number.
    pub phase: i64,
    /// The memory in which such launches pass their work on.
    pub shared_bytes: Size,
    /// How much faster its products are than plain f32's.
    pub speedup: f64,
    /// Whether the kernel can fail the call, by one of the body's [`checks`].
    pub has_checks: bool,
    /// Whether it counts as the stage before it, whose work it does for other sizes, or finishes.
    pub is_variant: bool,
    /// The operands that a result may lie on, as [`Launch`](opweld_runtime::plan::Launch) has them.
    pub overwritable: Vec<usize>,
    /// Whether a GPU's block takes tile after tile, and how its TMA sees the operands.
    pub is_persistent: bool,
    pub tensor_maps: Vec<TensorMap>,
}

impl Stage {
    /// The same, for the calls in which `condition` is one. In the others it is zero.
    fn only_if(self, condition: &Size) -> Self {
        Self { tiles: &self.tiles * condition, ..self }
    }
}

impl From<Stage> for Schedule {
    fn from(stage: Stage) -> Self {
        Self { stages: vec![stage], panels: None }
    }
}

fn schedule(task: Task, frame: Option<&Frame>) -> Result<Schedule, GraphError> {
    let is_norm = task
        .body
        .values()
        .any(|value| matches!(task.body.node(value).op, Op::LayerNorm { .. } | Op::RmsNorm { .. }));
    let method = lower::method(task);
    let body = &lower::lowered(task.body, method)?;
    let task = Task { body, ..task };
    if task.machine.is_gpu() {
        return Ok(gpu::schedule(task, frame));
    }
    Ok(cpu::schedule(task, frame, method, is_norm))
}

/// How many leading axes of a matmul's result make its batch. Matrices that share their right
/// operand are one tall matrix.
fn batch_rank(body: &Graph, product: Value) -> usize {
    let node = body.node(product);
    let right = body.ty(body.node(product).args[1]);
    let last_varying = right.shape[..right.rank() - 2].iter().rposition(|size| *size != 1);
    last_varying.map_or(0, |last| node.ty.rank() - right.rank() + last + 1)
}
