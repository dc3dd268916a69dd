//! Where the panels of a product's right operand come from.

use opweld_ir::kernel::{Pointer, Val};
use opweld_ir::{DType, Op, Size};

use super::{Blocking, Product};
use crate::schedule::emitter::Emitter;
use crate::schedule::index::{broadcast, flatten};
use crate::schedule::pack::{Panels, Range, Source, window_entries};
use crate::schedule::{PanelSource, Task, scalar};

pub(super) struct Right<'a> {
    product: &'a Product<'a>,
    blocking: &'a Blocking,
    packing: Packing,
    /// What the panels hold.
    pub dtype: DType,
    /// The elements in one whole panel.
    panel_len: Size,
}

enum Packing {
    /// The compiler packs this operand, and keeps its dtype.
    Constant(usize),
    /// Each tile packs its own, which is best while there is one block of rows to use them on.
    /// When this size is 1 and not 0, a launch of its own has packed them all instead.
    Runtime { ahead: Size },
}

impl<'a> Right<'a> {
    pub fn of(task: Task, product: &'a Product, blocking: &'a Blocking) -> Self {
        let (node, lanes) = (task.body.node(product.right), blocking.tile.lanes);
        let (packing, dtype, rows) = match node.op {
            Op::Input(position) if task.constants[position] => {
                (Packing::Constant(position), node.ty.dtype, product.k.clone())
            }
            _ => {
                // Windows overlap, so all of them together would be many times their source.
                let is_small = window_entries(task.body, product.right).is_none();
                let ahead = &blocking.is_tall * i64::from(is_small);
                (Packing::Runtime { ahead }, product.wide, product.k.ceil_div(lanes) * lanes)
            }
        };
        Self { product, blocking, packing, dtype, panel_len: rows * blocking.tile.columns() }
    }

    /// How many panels a launch of their own packs.
    fn panels_ahead(&self) -> Size {
        match &self.packing {
            Packing::Constant(_) => 0.into(),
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
            Packing::Constant(position) => Some(PanelSource::Constant(position, Panels { width })),
            Packing::Runtime { .. } => {
                self.is_packed_ahead().then_some(PanelSource::Temporary(bytes))
            }
        }
    }

    /// The index in the operand's batch of the matrix that serves the product's `batch`.
    pub fn matrix(&self, cx: &Emitter, batch: &Size) -> Vec<Size> {
        let index = cx.unflatten(&(batch * &self.product.m), self.product.row_shape);
        broadcast(&index[..index.len() - 1], self.product.right_batch)
    }

    fn pack<'b>(
        &self,
        cx: &Emitter<'b>,
        to: Pointer<'b>,
        matrix: &[Size],
        panel: Val<'b>,
        stretch: Range<'b>,
    ) {
        let (Product { right, k, n, .. }, width) = (self.product, self.blocking.tile.columns());
        let index = |_: &Emitter, row: &Size, column: &Size| {
            [matrix, &[row.clone(), column.clone()]].concat()
        };
        let source = Source { value: *right, rows: k, columns: n, index: &index };
        source.pack_panel(cx, to, stretch, &self.blocking.depth.into(), panel * width, width);
    }

    /// The pack kernel. A tile is a panel, but they advance together, to read the source in order.
    pub fn pack_ahead(&self, cx: &Emitter) -> Size {
        let (Product { right_batch, k, .. }, tile) = (self.product, self.blocking.tile);
        let ((first, end), panels, k) = (cx.tiles(), cx.size(&self.blocking.panels), cx.size(k));
        cx.b.repeat(0, k, tile.lanes, |start| {
            cx.b.repeat(first, end, 1, |number| {
                let matrix = cx.uniform(number.floor_div(panels), &Size::product(*right_batch));
                let (matrix, panel) =
                    (cx.unflatten(&matrix, right_batch), number.floor_mod(panels));
                let to = self.packed(cx, &matrix, panel, start);
                self.pack(cx, to, &matrix, panel, (start, (start + tile.lanes).min(k)));
            });
        });
        self.panels_ahead()
    }

    fn packed<'b>(
        &self,
        cx: &Emitter<'b>,
        matrix: &[Size],
        panel: Val<'b>,
        start: Val<'b>,
    ) -> Pointer<'b> {
        let first = cx.size(&(flatten(matrix, self.product.right_batch) * &self.blocking.panels));
        let offset =
            (first + panel) * cx.size(&self.panel_len) + start * self.blocking.tile.columns();
        cx.panels(scalar::stored_as(self.dtype)).at(offset)
    }

    /// A stretch of a panel, ready to multiply by, and what to fetch for the `next` panel and start.
    pub fn panel<'b>(
        &self,
        cx: &Emitter<'b>,
        matrix: &[Size],
        (panel, stretch): (Val<'b>, Range<'b>),
        next: (Val<'b>, Val<'b>),
    ) -> (Pointer<'b>, Option<Pointer<'b>>) {
        let packed = |(panel, start)| self.packed(cx, matrix, panel, start);
        let Packing::Runtime { ahead } = &self.packing else {
            return (packed((panel, stretch.0)), Some(packed(next)));
        };
        let own =
            cx.scratch(self.product.held(), self.blocking.depth * self.blocking.tile.columns());
        let is_ahead = cx.size(ahead).ne(0);
        cx.b.when(!is_ahead, || self.pack(cx, own, matrix, panel, stretch));
        let choose = |place| packed(place).or_unless(is_ahead, own);
        if self.is_packed_ahead() {
            (choose((panel, stretch.0)), Some(choose(next)))
        } else {
            (own, None)
        }
    }
}
