//! One binary, because each links LLVM.

mod artifacts;
mod calls;
mod convolution;
mod functions;
mod harness;
mod instructions;
mod random_graphs;
mod reductions;
mod skeletons;
