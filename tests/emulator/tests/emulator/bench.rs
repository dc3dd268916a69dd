//! A kernel to plant faults in.

use opweld_emulator::{Cause, Device, Fault, Launch, Model, Traffic};

const INPUT_WORDS: u32 = 1024;

/// Runs the body of a kernel, in which these registers are ready.
///
/// | `%t`, `%b` | the thread's and the block's number |
/// | `%in` | the address of 1024 words that count from 0 |
/// | `%out` | of as many that were never written |
/// | `%s` | of 4096 bytes of shared memory |
/// | `%in_t`, `%out_t`, `%s_t` | of word `%t` in each |
#[derive(Clone)]
pub struct Bench {
    pub body: String,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub dynamic_shared: usize,
    pub target: &'static str,
    pub bounds: &'static str,
}

pub struct Outcome {
    pub traffic: Traffic,
    device: Device,
    output: u64,
}

pub fn kernel(threads: u32, body: &str) -> Bench {
    Bench {
        body: body.into(),
        grid: [1; 3],
        block: [threads, 1, 1],
        dynamic_shared: 0,
        target: "sm_80",
        bounds: "",
    }
}

impl Bench {
    pub fn blocks(self, count: u32) -> Self {
        Self { grid: [count, 1, 1], ..self }
    }

    pub fn run(&self) -> Result<Outcome, Fault> {
        let Self { ref body, grid, block, dynamic_shared, target, bounds } = *self;
        let ptx = format!(
            ".version 8.7\n.target {target}\n.address_size 64
            .shared .align 16 .b8 tile[4096];
            .extern .shared .align 16 .b8 dynamic[];
            .visible .entry planted(.param .u64 input, .param .u64 output) {bounds} {{
                .reg .pred %p<4>;
                .reg .b32 %r<8>, %t, %b, %s, %s_t;
                .reg .b64 %rd<4>, %in, %out, %in_t, %out_t;
                mov.u32 %t, %tid.x;
                mov.u32 %b, %ctaid.x;
                mov.u32 %s, tile;
                ld.param.u64 %in, [input];
                ld.param.u64 %out, [output];
                mad.wide.u32 %in_t, %t, 4, %in;
                mad.wide.u32 %out_t, %t, 4, %out;
                mad.lo.u32 %s_t, %t, 4, %s;
                {body}
                ret;
            }}"
        );
        let mut device = Device::new(Model { patience: 100_000, ..Model::new(89) });
        let module = device.load(&ptx)?;
        let words: Vec<u8> = (0..INPUT_WORDS).flat_map(u32::to_le_bytes).collect();
        let input = device.allocate(words.len())?;
        let output = device.allocate(words.len())?;
        device.write(input, &words)?;
        let arguments: [&[u8]; 2] = [&input.to_le_bytes(), &output.to_le_bytes()];
        let launch =
            Launch { grid, block, dynamic_shared, allowed_shared: None, arguments: &arguments };
        let traffic = device.launch(module.kernel("planted").unwrap(), &launch)?;
        Ok(Outcome { traffic, device, output })
    }

    #[track_caller]
    pub fn passes(&self) -> Outcome {
        self.run().unwrap_or_else(|fault| panic!("{fault}"))
    }

    #[track_caller]
    pub fn fails(&self, cause: Cause) {
        match self.run() {
            Ok(_) => panic!("no {cause} was found in {}", self.body),
            Err(fault) => assert_eq!(fault.cause, cause, "{fault}"),
        }
    }

    /// The kernel is sound, and is not once `sound` is changed to `planted`.
    #[track_caller]
    pub fn plant(&self, sound: &str, planted: &str, cause: Cause) -> &Self {
        self.passes();
        assert!(self.body.contains(sound), "the kernel has no `{sound}`");
        Self { body: self.body.replacen(sound, planted, 1), ..*self }.fails(cause);
        self
    }
}

impl Outcome {
    pub fn output(&self, count: usize) -> Result<Vec<u32>, Fault> {
        let (words, _) = self.device.read(self.output, 4 * count)?.as_chunks();
        Ok(words.iter().copied().map(u32::from_le_bytes).collect())
    }
}
