//! Calls whose inputs, outputs, weights and working memory lie against pages that may not be touched.

use std::error::Error;
use std::ops::Range;

use itertools::izip;
use memmap2::MmapMut;
use opweld::{Device, Module, Tensor};
use opweld_ir::Buffer;
use opweld_runtime::Destination;

const PAGE: usize = 64 << 10;

/// Memory starts as this, so that reading what was never written shows.
const RUBBISH: u8 = 0x55;

/// Memory between two closed pages, pushed up against one of them as far as its alignment allows.
struct Fenced {
    pages: MmapMut,
    data: Range<usize>,
    alignment: usize,
}

impl Fenced {
    fn new(len: usize, alignment: usize, at_end: bool) -> Self {
        let room = len.next_multiple_of(PAGE);
        let mut pages = MmapMut::map_anon(room + 2 * PAGE).unwrap();
        for fence in [0, PAGE + room] {
            // SAFETY: the pages belong to this mapping, and nothing is to touch them.
            let status = unsafe {
                libc::mprotect(pages.as_mut_ptr().add(fence).cast(), PAGE, libc::PROT_NONE)
            };
            assert_eq!(status, 0);
        }
        let start = PAGE + if at_end { room - len.next_multiple_of(alignment) } else { 0 };
        let data = start..start + len;
        pages[start..start + len.next_multiple_of(alignment)].fill(RUBBISH);
        Self { pages, data, alignment }
    }

    fn holding(mut self, contents: &[u8]) -> Self {
        self.bytes().copy_from_slice(contents);
        self
    }

    /// Whether the bytes that alignment leaves before the closed page are as they were.
    fn is_intact(&self) -> bool {
        let slack = &self.pages[self.data.end..self.data.end.next_multiple_of(self.alignment)];
        slack.iter().all(|&byte| byte == RUBBISH)
    }

    fn bytes(&mut self) -> &mut [u8] {
        &mut self.pages[self.data.clone()]
    }
}

/// A kernel that reaches past the end of a tensor crashes, or else one that reaches before its start.
/// An emulated GPU checks every access itself.
pub fn call_fenced(
    module: &Module,
    inputs: &[Tensor],
    at_end: bool,
) -> Result<Vec<Tensor>, Box<dyn Error + Send + Sync>> {
    if module.device() != Device::Cpu {
        return opweld_stand_in::call(module, &Vec::from_iter(inputs));
    }
    // Its parts lay out their memory as the call goes.
    if module.artifact().parts().next().is_some() {
        return Ok(module.run(&Vec::from_iter(inputs))?);
    }
    let mut call = module.prepare(inputs.iter().map(|input| (input.dtype(), input.shape())))?;
    let copy = |input: &Tensor| Fenced::new(input.bytes().len(), 1, at_end).holding(input.bytes());
    let blank = |len: usize| Fenced::new(len, Buffer::ALIGNMENT, at_end);
    let mut own = Vec::new();
    let place = |len, contents: Option<&[u8]>| {
        let mut memory = contents.map_or_else(|| blank(len), |bytes| blank(len).holding(bytes));
        let start = memory.bytes().as_mut_ptr();
        own.push(memory);
        start
    };
    // SAFETY: the memory is aligned, and `own` keeps it until the call has run.
    unsafe { call.relocate(place) };
    let mut sources: Vec<_> = inputs.iter().map(copy).collect();
    let mut results: Vec<_> = call.output_bytes().iter().copied().map(blank).collect();
    let addresses: Vec<_> = sources.iter_mut().map(|source| source.bytes().as_ptr()).collect();
    let to =
        |result: &mut Fenced| Destination { start: result.bytes().as_mut_ptr(), is_fresh: true };
    // SAFETY: each tensor has memory of its own, of its prepared size.
    unsafe { call.run(&addresses, &results.iter_mut().map(to).collect::<Vec<_>>()) }?;

    assert!(own.iter().chain(&results).all(Fenced::is_intact), "a buffer was overrun");

    let outputs = izip!(module.signature().outputs(), call.output_shapes(), &mut results);
    let outputs = outputs.map(|(port, shape, result)| {
        Tensor::from_bytes(port.ty.dtype, shape, result.bytes().to_vec())
    });
    Ok(outputs.collect::<Result<_, _>>()?)
}
