//! Calls whose inputs and outputs lie against pages that may not be touched.

use std::error::Error;
use std::ops::Range;

use itertools::izip;
use memmap2::MmapMut;
use opweld::{Device, Module, Tensor};
use opweld_ir::Buffer;
use opweld_runtime::Destination;

const PAGE: usize = 64 << 10;

/// Outputs start as this, so that one which is not written shows.
const RUBBISH: u8 = 0x55;

/// Memory between two closed pages, pushed up against one of them as far as its alignment allows.
struct Fenced {
    pages: MmapMut,
    data: Range<usize>,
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
        let data = start..start + len.next_multiple_of(alignment);
        Self { pages, data }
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
    let mut call = module.prepare(inputs.iter().map(|input| (input.dtype(), input.shape())))?;
    let copy = |input: &Tensor| {
        let mut copy = Fenced::new(input.bytes().len(), 1, at_end);
        copy.bytes().copy_from_slice(input.bytes());
        copy
    };
    // Kernels write straight to an output only if it is aligned.
    let blank = |&len: &usize| {
        let mut blank = Fenced::new(len, Buffer::ALIGNMENT, at_end);
        blank.bytes().fill(RUBBISH);
        blank
    };
    let mut sources: Vec<_> = inputs.iter().map(copy).collect();
    let mut results: Vec<_> = call.output_bytes().iter().map(blank).collect();
    let addresses: Vec<_> = sources.iter_mut().map(|source| source.bytes().as_ptr()).collect();
    let to =
        |result: &mut Fenced| Destination { start: result.bytes().as_mut_ptr(), is_fresh: true };
    // SAFETY: each tensor has memory of its own, of its prepared size.
    unsafe { call.run(&addresses, &results.iter_mut().map(to).collect::<Vec<_>>()) }?;

    let ports = module.signature().outputs();
    let outputs = izip!(ports, call.output_shapes(), call.output_bytes(), &mut results);
    let outputs = outputs.map(|(port, shape, &len, result)| {
        let (data, slack) = result.bytes().split_at(len);
        assert!(slack.iter().all(|&byte| byte == RUBBISH), "`{}` was overrun", port.name);
        Tensor::from_bytes(port.ty.dtype, shape, data.to_vec())
    });
    Ok(outputs.collect::<Result<_, _>>()?)
}
