//! A kernel to plant faults in.

use opweld_emulator::{Axis, Cause, Device, Fault, Launch, Model, Swizzle, TensorMap, Traffic};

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
    pub capability: u32,
    pub swizzle: Swizzle,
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
        capability: 89,
        swizzle: Swizzle::None,
    }
}

/// A kernel for sm_90a, which has these too.
///
/// | `%from`, `%to` | tensor maps of the input and the output as 32 rows, with boxes of 8 whole rows |
/// | `%stage`, `%stage_t` | the address of 4096 bytes that are aligned to 1024, and of word `%t` |
/// | `%full`, `%empty` | of room for an mbarrier each |
/// | `%first` | whether this is thread 0 |
///
/// `wait(address, parity)` stands for a loop that waits on an mbarrier.
pub fn hopper(threads: u32, body: &str) -> Bench {
    let body = format!(
        ".shared .align 1024 .b8 stage[4096];
        .shared .align 8 .b8 mbarriers[16];
        .reg .pred %first;
        .reg .b32 %stage, %stage_t, %full, %empty;
        .reg .b64 %from, %to;
        mov.u64 %from, from; cvta.param.u64 %from, %from;
        mov.u64 %to, to; cvta.param.u64 %to, %to;
        mov.u32 %stage, stage;
        mad.lo.u32 %stage_t, %t, 4, %stage;
        mov.u32 %full, mbarriers;
        add.u32 %empty, %full, 8;
        setp.eq.u32 %first, %t, 0;
        {body}"
    );
    Bench { target: "sm_90a", capability: 90, ..kernel(threads, &body) }
}

fn expand_waits(body: &str) -> String {
    let Some((before, rest)) = body.split_once("wait(") else { return body.into() };
    let (address, rest) = rest.split_once(',').unwrap();
    let (parity, rest) = rest.split_once(");").unwrap();
    let after = expand_waits(rest);
    format!(
        "{before} {{ .reg .pred done;
        again: mbarrier.try_wait.parity.shared::cta.b64 done, [{address}], {parity};
        @!done bra again; }} {after}"
    )
}

fn tensor_map(address: u64, swizzle: Swizzle) -> Result<[u8; TensorMap::SIZE], Fault> {
    let axes = vec![
        Axis { extent: 32, stride: 4, side: 32, step: 1 },
        Axis { extent: 32, stride: 128, side: 8, step: 1 },
    ];
    TensorMap { address, element: 4, rounds: false, swizzle, axes }.encode()
}

impl Bench {
    pub fn blocks(self, count: u32) -> Self {
        Self { grid: [count, 1, 1], ..self }
    }

    pub fn run(&self) -> Result<Outcome, Fault> {
        let Self { ref body, grid, block, dynamic_shared, target, bounds, capability, swizzle } =
            *self;
        let body = expand_waits(body);
        let ptx = format!(
            ".version 8.7\n.target {target}\n.address_size 64
            .shared .align 16 .b8 tile[4096];
            .extern .shared .align 16 .b8 dynamic[];
            .visible .entry planted(
                .param .u64 input, .param .u64 output,
                .param .align 64 .b8 from[128], .param .align 64 .b8 to[128]
            ) {bounds} {{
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
        let mut device = Device::new(Model { patience: 100_000, ..Model::new(capability) });
        let module = device.load(&ptx)?;
        let words: Vec<u8> = (0..INPUT_WORDS).flat_map(u32::to_le_bytes).collect();
        let input = device.allocate(words.len())?;
        let output = device.allocate(words.len())?;
        device.write(input, &words)?;
        let from = tensor_map(input, swizzle)?;
        let to = tensor_map(output, swizzle)?;
        let arguments: [&[u8]; 4] = [&input.to_le_bytes(), &output.to_le_bytes(), &from, &to];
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

    /// As [`Self::plant`], where several checks have the same cause and `words` tell them apart.
    #[track_caller]
    pub fn plant_saying(&self, sound: &str, planted: &str, cause: Cause, words: &str) -> &Self {
        self.plant(sound, planted, cause);
        let bench = Self { body: self.body.replacen(sound, planted, 1), ..*self };
        let message = bench.run().err().unwrap().message;
        assert!(message.contains(words), "{message}");
        self
    }
}

impl Outcome {
    pub fn output(&self, count: usize) -> Result<Vec<u32>, Fault> {
        let (words, _) = self.device.read(self.output, 4 * count)?.as_chunks();
        Ok(words.iter().copied().map(u32::from_le_bytes).collect())
    }
}
