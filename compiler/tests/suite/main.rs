//! One binary, because each links LLVM.

mod artifacts;
mod attention_gradients;
mod borrowed;
mod broadcasts;
mod calls;
mod control;
mod conv_gradients;
mod convolution;
#[cfg(all(feature = "llvm", feature = "cuda"))]
mod costs;
mod decoding;
mod devices;
mod faults;
mod fences;
mod few_filters;
mod functions;
#[cfg(all(feature = "llvm", feature = "cuda"))]
mod gpu_formats;
#[cfg(all(feature = "llvm", feature = "cuda"))]
mod gpu_offsets;
#[cfg(all(feature = "llvm", feature = "cuda"))]
mod gpu_sharing;
#[cfg(all(feature = "llvm", feature = "cuda"))]
mod gpu_streams;
#[cfg(all(feature = "llvm", feature = "cuda"))]
mod gpu_tiles;
#[cfg(all(feature = "llvm", feature = "cuda"))]
mod gpu_traffic;
mod gradients;
mod harness;
#[cfg(all(feature = "llvm", feature = "cuda"))]
mod hopper;
mod indices;
mod instructions;
mod integer_products;
mod integers;
mod interrupts;
mod large;
mod limits;
mod op_table;
mod policies;
mod quantization;
mod random_bits;
mod random_graphs;
mod reductions;
mod references;
mod resizing;
mod results;
mod serving;
mod sessions;
mod sizes;
mod skeletons;
mod sorting;
mod stages;
mod stencils;
mod transposed;
mod tuning;
mod user_functions;
mod weights;
mod winograd;
