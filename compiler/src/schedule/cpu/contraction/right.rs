//! Where the panels of a product's right operand come from.

use itertools::iproduct;
use opweld_ir::kernel::{Dot, Pointer, Scalar, Val};
use opweld_ir::{DType, Graph, Op, Size};

use super::coded::Coded;
use super::panels::{Panels, Rows};
use super::{Blocking, Product};
use crate::analysis::exact::is_decoded;
use crate::analysis::values::base;
use crate::schedule::cpu::STREAMS;
use crate::schedule::cpu::dot::{TWO_BYTES, joined, unpacked};
use crate::schedule::cpu::pack::{Source, window_entries};
use crate::schedule::cpu::tile::{Operands, by_height};
use crate::schedule::emit::emitter::Emitter;
use crate::schedule::emit::index::{Range, flatten};
use crate::schedule::emit::scalar;
use crate::schedule::{PanelSource, Task};

pub(super) struct Right<'a> {
    product: &'a Product<'a>,
    blocking: &'a Blocking,
    packing: Packing<'a>,
    /// What the panels are stored in. The terms of a dot product count as one element.
    dtype: DType,
    /// The elements in one whole panel.
    panel_len: Size,
}

enum Packing<'a> {
    /// The compiler packs this operand, and keeps its dtype.
    Constant(usize),
    /// Likewise, but the panels hold bytes.
    Coded(&'a Coded),
    /// Each tile packs its own, which is best while there is one block of rows to use them on.
    /// When this size is 1 and not 0, a launch of its own has packed them all instead.
    Runtime { ahead: Size },
}

/// A k-block of a panel as the compiler packed it, and the one to fetch meanwhile.
#[derive(Clone, Copy)]
pub(super) struct Packed<'b> {
    pub start: Pointer<'b>,
    pub next: Pointer<'b>,
    pub depth: Val<'b>,
}

/// A k-block of a panel, ready to multiply by.
pub(super) struct Ready<'b> {
    pub panel: Pointer<'b>,
    /// What the register tile is to fetch meanwhile, and how many of its elements that is as long as.
    pub next: Option<(Pointer<'b>, Val<'b>)>,
    /// The panel as it is stored, which a product with few rows reads instead.
    pub packed: Option<Packed<'b>>,
}

/// Whether the whole right operand may be packed. All the windows of a tensor, or a
/// batch of experts decoded, would be many times its size.
fn is_worth_storing(body: &Graph, product: &Product) -> bool {
    let Product { right, right_batch, m, k, n, .. } = product;
    let has_windows = window_entries(body, *right).is_some();
    if Size::product(*right_batch) != 1 {
        return !has_windows && !is_decoded(body, *right);
    }
    // Windows are no burden if the other operand, or the result, is twice as large.
    let are_few = (m - n * 2).is_never_negative() || (m - k * 2).is_never_negative();
    !has_windows || are_few
}

impl<'a> Right<'a> {
    pub fn of(task: Task, product: &'a Product, blocking: &'a Blocking) -> Self {
        let mut node = task.body.node(base(task.body, product.right));
        let tile = blocking.tile;
        let is_bytes = product.dot.is_some_and(|dot| dot != Dot::Pairs);
        if let Op::Cast { to } = node.op
            && (is_bytes || to == DType::F32 && task.body.ty(node.args[0]).dtype.widened() == to)
        {
            node = task.body.node(node.args[0]);
        }
        let len = |rows: &Size| rows.ceil_div(product.group()) * tile.columns();
        let (packing, dtype, panel_len) = match (&node.op, &product.coded) {
            (_, Some(coded)) => (
                Packing::Coded(coded),
                product.wide,
                product.k.ceil_div(coded.block) * coded.record_len(tile),
            ),
            (&Op::Input(position), _) if task.constants[position] && product.dot.is_none() => {
                (Packing::Constant(position), node.ty.dtype, len(&product.k))
            }
            (&Op::Input(position), _) if task.constants[position] && is_bytes => {
                let dtype = if product.dot == Some(Dot::Words) { TWO_BYTES } else { product.wide };
                (Packing::Constant(position), dtype, len(&product.k))
            }
            (&Op::Input(position), _)
                if task.constants[position] && node.ty.dtype == DType::BF16 =>
            {
                (Packing::Constant(position), product.wide, len(&product.k))
            }
            _ => {
                let ahead = &blocking.is_tall * i64::from(is_worth_storing(task.body, product));
                (
                    Packing::Runtime { ahead },
                    product.wide,
                    len(&(product.k.ceil_div(tile.lanes) * tile.lanes)),
                )
            }
        };
        Self { product, blocking, packing, dtype, panel_len }
    }

    /// How many panels a launch of their own packs.
    fn panels_ahead(&self) -> Size {
        match &self.packing {
            Packing::Constant(_) | Packing::Coded(_) => 0.into(),
            Packing::Runtime { ahead } => {
                ahead * Size::product(self.product.right_batch) * &self.blocking.panels
            }
        }
    }

    pub fn is_packed_ahead(&self) -> bool {
        self.panels_ahead() != 0
    }

    pub fn source(&self) -> Option<PanelSource> {
        let width = self.blocking.tile.columns() as usize;
        let bytes = self.panels_ahead() * &self.panel_len * self.dtype.bytes() as i64;
        match self.packing {
            Packing::Constant(position) => {
                let Product { right_batch, k, n, .. } = self.product;
                let shape =
                    [&Size::product(*right_batch), k, n].map(|size| size.expected() as usize);
                let rows = Rows::Interleaved { shape, group: self.product.group() as usize };
                Some(PanelSource::Constant(vec![position], Panels { width, rows }))
            }
            Packing::Coded(coded) => Some(coded.source(self.blocking.tile)),
            Packing::Runtime { .. } => {
                self.is_packed_ahead().then_some(PanelSource::Temporary(bytes))
            }
        }
    }

    fn pack<'b>(
        &self,
        cx: &Emitter<'b>,
        to: Pointer<'b>,
        matrix: &[Size],
        panel: Val<'b>,
        k_block: Range<'b>,
    ) {
        let Product { right, k, n, .. } = self.product;
        let width = self.blocking.tile.columns();
        let index = |_: &Emitter, row: &Size, column: &Size| {
            [matrix, &[row.clone(), column.clone()]].concat()
        };
        let source = Source { value: *right, rows: k, columns: n, index: &index };
        let depth = self.blocking.depth;
        let height = k_block.1 - k_block.0;
        let group = self.product.group();
        let wide = if group > 1 { cx.scratch(self.product.held(), depth * width) } else { to };
        source.pack_panel(cx, wide, k_block, &depth.into(), panel * width, width);
        if group > 1 {
            cx.b.repeat(0, height, group, |row| {
                for column in (0..width).step_by(cx.lanes) {
                    let term = |step: i64| {
                        let exists = Some((row + step).lt(height)).filter(|_| step > 0);
                        wide.at(row * width).at(step * width + column).load_masked(cx.lanes, exists)
                    };
                    let terms: Vec<_> = (0..group).map(term).collect();
                    to.at(row * (width / group)).at(column).store(joined(&terms));
                }
            });
        }
    }

    /// The pack kernel. A tile is a panel, but they advance together, to read the source in order.
    pub fn pack_ahead(&self, cx: &Emitter) -> Size {
        let Product { right_batch, k, .. } = self.product;
        let tile = self.blocking.tile;
        let (first, end) = cx.tiles();
        let panels = cx.size(&self.blocking.panels);
        let k = cx.size(k);
        cx.b.repeat(0, k, tile.lanes, |start| {
            cx.b.repeat(first, end, 1, |number| {
                let matrix = cx.uniform(number.floor_div(panels), &Size::product(*right_batch));
                let matrix = cx.unflatten(&matrix, right_batch);
                let panel = number.floor_mod(panels);
                let to = self.address(cx, &matrix, (panel, start));
                self.pack(cx, to, &matrix, panel, (start, (start + tile.lanes).min(k)));
            });
        });
        self.panels_ahead()
    }

    /// Where a packed panel has its row `start`.
    fn address<'b>(
        &self,
        cx: &Emitter<'b>,
        matrix: &[Size],
        (panel, start): (Val<'b>, Val<'b>),
    ) -> Pointer<'b> {
        let Blocking { tile, panels, .. } = self.blocking;
        let (of, matrix, within) = match self.packing {
            Packing::Coded(coded) => (
                Scalar::I8,
                coded.matrix(cx, matrix),
                start.floor_div(coded.block) * coded.record_len(*tile),
            ),
            _ => {
                let matrix = cx.size(&flatten(matrix, self.product.right_batch));
                (
                    scalar::stored_as(self.dtype),
                    matrix,
                    start * (tile.columns() / self.product.group()),
                )
            }
        };
        cx.panels(of).at((matrix * cx.size(panels) + panel) * cx.size(&self.panel_len) + within)
    }

    /// `next` is the panel and the start of the k-block that follow.
    pub fn panel<'b>(
        &self,
        cx: &Emitter<'b>,
        matrix: &[Size],
        (panel, k_block): (Val<'b>, Range<'b>),
        next: (Val<'b>, Val<'b>),
    ) -> Ready<'b> {
        let Blocking { tile, depth, .. } = self.blocking;
        let places = [(panel, k_block.0), next];
        let addresses = || places.map(|place| self.address(cx, matrix, place));
        let scratch =
            || cx.scratch(self.product.held(), depth / self.product.group() * tile.columns());
        let len = (k_block.1 - k_block.0).ceil_div(self.product.group()) * tile.columns();
        if let Packing::Runtime { ahead } = &self.packing {
            let own = scratch();
            let is_ahead = cx.size(ahead).ne(0);
            cx.b.when(!is_ahead, || self.pack(cx, own, matrix, panel, k_block));
            if !self.is_packed_ahead() {
                return Ready { panel: own, next: None, packed: None };
            }
            let [panel, next] = addresses().map(|address| address.or_unless(is_ahead, own));
            return Ready { panel, next: Some((next, len)), packed: None };
        }
        let [start, next] = addresses();
        let packed = Packed { start, next, depth: k_block.1 - k_block.0 };
        let (panel, next) = match self.packing {
            Packing::Coded(coded) => {
                let own = scratch();
                let decode = || coded.decode(cx, *tile, packed, self.product.dot, own);
                cx.b.when(!self.has_few_rows(cx), decode);
                (own, None)
            }
            _ if self.dtype == self.product.wide => (start, Some((next, len))),
            // Widening in the register tile would take the FMAs' slots again for each tile.
            _ => {
                let own = scratch();
                cx.b.when(!self.has_few_rows(cx), || self.widen(cx, start, len, own));
                let narrowing = (self.product.wide.bytes() / self.dtype.bytes()) as i64;
                (own, Some((next.cast(self.product.held()), len.ceil_div(narrowing))))
            }
        };
        Ready { panel, next, packed: Some(packed) }
    }

    fn widen<'b>(&self, cx: &Emitter<'b>, from: Pointer<'b>, len: Val<'b>, to: Pointer<'b>) {
        let width = self.blocking.tile.columns();
        cx.b.repeat(0, len, width, |row| {
            for place in (0..width).step_by(cx.lanes).map(|column| row + column) {
                to.at(place).store(unpacked(from.at(place).load(cx.lanes), self.dtype));
            }
        });
    }

    fn has_few_rows<'b>(&self, cx: &Emitter<'b>) -> Val<'b> {
        cx.size(&self.product.m).le(self.blocking.tile.few_rows())
    }

    /// Calls `finish(row, column, sums)` for each vector of a register tile's product. Its panel
    /// has so many of its block before it, and after it.
    pub fn multiply<'b>(
        &self,
        cx: &Emitter<'b>,
        operands: Operands<'_, 'b>,
        packed: Option<Packed<'b>>,
        around: [Val<'b>; 2],
        finish: impl Fn(i64, i64, Val<'b>),
    ) {
        let tile = self.blocking.tile;
        let Product { m, dot, coded, .. } = self.product;
        let by_panel = || tile.multiply(cx, operands, m.as_constant(), &finish);
        let Some(packed) = packed else { return by_panel() };
        let stored = Operands { right: packed.start, right_dtype: self.dtype, ..operands };
        let of_few = |height| match coded {
            Some(coded) => coded.multiply(cx, tile, (operands.left, height), packed, *dot, &finish),
            None => self.multiply_abreast(cx, stored, height, around, &finish),
        };
        // Codes take much code for each height.
        let most = m.as_constant().unwrap_or(tile.few_rows());
        let heights = if coded.is_some() { &[1, most][..] } else { &[1, 2, most] };
        cx.b.branch(
            self.has_few_rows(cx),
            || by_height(cx, cx.size(m), heights, &of_few),
            by_panel,
        );
    }

    /// The same for a few rows. The first panel of each few does the work of them all.
    fn multiply_abreast<'b>(
        &self,
        cx: &Emitter<'b>,
        operands: Operands<'_, 'b>,
        height: i64,
        [before, after]: [Val<'b>; 2],
        finish: impl Fn(i64, i64, Val<'b>),
    ) {
        let tile = self.blocking.tile;
        let width = self.blocking.tile.columns();
        let sums = cx.matrix(self.product.held(), height, STREAMS * width);
        let place = before.floor_mod(STREAMS);
        cx.b.when(place.eq(0), || {
            let panel = |step| operands.right.at(after.min(step) * cx.size(&self.panel_len));
            tile.multiply_abreast(cx, operands, height, (0..STREAMS).map(panel).collect(), sums)
        });
        for (row, column) in iproduct!(0..height, (0..width).step_by(cx.lanes)) {
            finish(row, column, sums.row(row).at(place * width + column).load(cx.lanes));
        }
    }
}
