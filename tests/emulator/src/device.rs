//! A GPU as its host sees it: memory, modules and launches.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use serde::{Deserialize, Serialize};

use crate::cluster::Cluster;
use crate::fault::{Result, ensure, fault};
use crate::kernel::Kernel;
use crate::memory::{Memory, Region, Regions, Space};
use crate::names::Placed;
use crate::syntax::{self, Variable};
use crate::traffic::{Counts, LineTraffic, Traffic};
use crate::warp::LANES;

/// A kind of GPU, with its driver.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Model {
    /// 89 for compute capability 8.9.
    pub capability: u32,
    /// In bytes.
    pub memory: usize,
    /// The latest PTX that the driver reads: 87 for 8.7.
    pub ptx_version: u32,
    /// How many instructions a block may run before it is taken to be stuck.
    pub patience: u64,
    /// If present, a launch runs only so many blocks at each end of its grid's first axis.
    pub ends: Option<u32>,
    /// What the driver reports. It changes nothing of how a launch runs.
    #[serde(default = "few_multiprocessors")]
    pub multiprocessors: u32,
}

/// So that a persistent block has several tiles even of a small problem.
const fn few_multiprocessors() -> u32 {
    4
}

impl Model {
    pub const GRID_LIMIT: [u32; 3] = [i32::MAX as u32, 65535, 65535];
    pub const BLOCK_LIMIT: [u32; 3] = [1024, 1024, 64];
    /// The most blocks that every GPU with clusters allows in one.
    pub const CLUSTER_LIMIT: usize = 8;
    /// Of a multiprocessor.
    pub const REGISTERS: u32 = 1 << 16;
    /// The shared memory that a block can have without asking for more.
    pub const DEFAULT_SHARED: usize = 48 << 10;

    pub const fn new(capability: u32) -> Self {
        Self {
            capability,
            memory: 16 << 30,
            ptx_version: 99,
            patience: 1 << 28,
            ends: None,
            multiprocessors: few_multiprocessors(),
        }
    }

    /// The most shared memory that a block can ask for.
    pub fn shared_limit(&self) -> usize {
        let kibibytes = match self.capability {
            ..80 => 64,
            80 | 87 => 163,
            90..120 => 227,
            _ => 99,
        };
        kibibytes << 10
    }
}

pub struct Module {
    kernels: Vec<Arc<Kernel>>,
}

impl Module {
    pub fn kernel(&self, name: &str) -> Option<&Arc<Kernel>> {
        self.kernels.iter().find(|kernel| kernel.name == name)
    }
}

#[derive(Clone, Copy)]
pub struct Launch<'a> {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub dynamic_shared: usize,
    /// The dynamic shared memory that the host has asked to allow this kernel, if it has.
    pub allowed_shared: Option<usize>,
    pub arguments: &'a [&'a [u8]],
}

impl Launch<'_> {
    pub(crate) fn threads(&self) -> usize {
        self.block.iter().map(|&size| size as usize).product()
    }

    pub(crate) fn warps(&self) -> usize {
        self.threads().div_ceil(LANES)
    }

    fn check(&self, kernel: &Kernel, model: &Model) -> Result<()> {
        let Self { grid, block, dynamic_shared, .. } = *self;
        let within = |extent: [u32; 3], limit: [u32; 3]| {
            (0..3).all(|axis| (1..=limit[axis]).contains(&extent[axis]))
        };
        ensure!(within(grid, Model::GRID_LIMIT), BadLaunch, "a grid cannot be {grid:?}");
        ensure!(within(block, Model::BLOCK_LIMIT), BadLaunch, "a block cannot be {block:?}");
        let threads = self.threads();
        let limit = kernel.thread_limit() as usize;
        ensure!(threads <= limit, BadLaunch, "{threads} threads are more than {limit}");
        let required = kernel.bounds.required_threads.unwrap_or(block);
        ensure!(block == required, BadLaunch, "a block must be {required:?}, not {block:?}");
        let registers = kernel.registers().unwrap_or(0) as usize * self.warps() * LANES;
        let fits = registers <= Model::REGISTERS as usize;
        ensure!(
            fits || !kernel.sets_registers(),
            BadLaunch,
            "a block cannot have {registers} registers"
        );

        let cluster = kernel.cluster_shape();
        let has_shape = kernel.bounds.cluster.is_some() || !kernel.bounds.needs_cluster;
        ensure!(
            has_shape,
            BadLaunch,
            "`.explicitcluster` needs `.reqnctapercluster` in this launch"
        );
        let is_portable = (1..=Model::CLUSTER_LIMIT).contains(&kernel.cluster_size());
        ensure!(is_portable, BadLaunch, "a cluster cannot be {cluster:?}");
        let divides = (0..3).all(|axis| grid[axis] % cluster[axis] == 0);
        ensure!(divides, BadLaunch, "a grid of {grid:?} is not made of clusters of {cluster:?}");

        let fixed = kernel.static_shared();
        let allowed = self.allowed_shared.unwrap_or(Model::DEFAULT_SHARED - fixed);
        let allowed = allowed.min(model.shared_limit() - fixed);
        ensure!(
            dynamic_shared <= allowed,
            BadLaunch,
            "{dynamic_shared} bytes of dynamic shared memory are more than {allowed}"
        );

        let sizes = self.arguments.iter().map(|argument| argument.len());
        ensure!(
            sizes.eq(kernel.parameter_sizes()),
            BadLaunch,
            "the arguments do not match the parameters"
        );
        Ok(())
    }
}

/// Shared by all devices, so that an address on one is never valid on another, nor valid twice.
static NEXT_ADDRESS: AtomicU64 = AtomicU64::new(1 << 40);
/// All that the driver promises of an allocation.
const ALIGNMENT: u64 = 256;
const GAP: u64 = 1 << 20;

pub struct Device {
    pub model: Model,
    memory: Regions,
}

impl Device {
    pub fn new(model: Model) -> Self {
        Self { model, memory: Regions::default() }
    }

    pub fn free_bytes(&self) -> usize {
        self.model.memory - self.memory.0.iter().map(|region| region.size).sum::<usize>()
    }

    pub fn allocate(&mut self, size: usize) -> Result<u64> {
        let free = self.free_bytes();
        ensure!(size <= free, OutOfMemory, "{size} bytes are wanted, and {free} are free");
        let room = (size as u64).next_multiple_of(GAP) + GAP;
        let address = NEXT_ADDRESS.fetch_add(room, Ordering::Relaxed) + ALIGNMENT;
        self.memory.0.push(Region::new(
            format!("the allocation at {address:#x}"),
            address,
            size,
            1,
        ));
        Ok(address)
    }

    pub fn free(&mut self, address: u64) -> Result<()> {
        let index = self.memory.0.iter().position(|region| region.start == address);
        self.memory.0.remove(
            index.ok_or_else(|| fault!(OutOfBounds, "no allocation starts at {address:#x}"))?,
        );
        Ok(())
    }

    pub fn write(&mut self, address: u64, bytes: &[u8]) -> Result<()> {
        let (index, span) = self.memory.find(address, bytes.len())?;
        self.memory.0[index].write(span.start, bytes);
        Ok(())
    }

    pub fn read(&self, address: u64, size: usize) -> Result<&[u8]> {
        let (index, span) = self.memory.find(address, size)?;
        self.memory.0[index].read(span)
    }

    pub fn load(&mut self, ptx: &str) -> Result<Module> {
        let source = syntax::parse(ptx)?;
        let Model { capability, ptx_version, .. } = self.model;
        ensure!(
            source.version <= ptx_version,
            Version,
            "{} is later than {ptx_version}",
            source.version
        );
        let target = source.target.capability;
        ensure!(
            source.target.runs_on(capability),
            Architecture,
            "this code for sm_{target} cannot run on sm_{capability}"
        );

        let globals = source.variables.iter().filter(|variable| variable.space == Space::Global);
        let globals = globals.map(|variable| self.place(variable)).collect::<Result<Vec<_>>>()?;
        let kernels = source.entries.iter().map(|entry| {
            let name = entry.name;
            let kernel = Kernel::decode(&source, entry, &globals)
                .map_err(|fault| fault.at(format!("`{name}`")))?;
            let shared = kernel.static_shared();
            ensure!(
                shared <= Model::DEFAULT_SHARED,
                Malformed,
                "`{name}` declares {shared} bytes of shared memory"
            );
            Ok(Arc::new(kernel))
        });
        Ok(Module { kernels: kernels.collect::<Result<_>>()? })
    }

    fn place(&mut self, variable: &Variable) -> Result<Placed> {
        let mut bytes = variable.initial.clone();
        bytes.resize(variable.size.unwrap_or(bytes.len()), 0);
        let address = self.allocate(bytes.len())?;
        self.write(address, &bytes)?;
        let name = variable.name.into();
        let size = Some(bytes.len());
        Ok(Placed { name, space: Space::Global, address, size })
    }

    pub fn launch(&mut self, kernel: &Kernel, launch: &Launch) -> Result<Traffic> {
        launch
            .check(kernel, &self.model)
            .map_err(|fault| fault.at(format!("`{}`", kernel.name)))?;
        let mut cluster =
            Cluster::new(kernel, launch, Memory::new(&mut self.memory, kernel, launch));
        let outcome = cluster.run_all(&self.model);
        let buffers = cluster.memory.finish();
        outcome?;

        let mut lines = Vec::new();
        let mut opcodes = BTreeMap::new();
        for (instruction, tally) in kernel.code.iter().zip(cluster.tallies) {
            let counts @ Counts { executions, sectors, shared_phases, .. } = tally.counts;
            if executions > 0 {
                *opcodes.entry(instruction.opcode()).or_default() += executions;
            }
            if sectors + shared_phases > 0 {
                lines.push(LineTraffic {
                    line: instruction.line,
                    text: instruction.text.clone(),
                    counts,
                    footprint: tally.footprint(),
                });
            }
        }
        let opcodes = opcodes.into_iter().map(|(opcode, count)| (opcode.into(), count)).collect();
        Ok(Traffic {
            kernel: kernel.name.clone(),
            grid: launch.grid,
            block: launch.block,
            lines,
            buffers,
            opcodes,
        })
    }
}
