# Each target installs what it needs. Pass options to a script with ARGS, as in
#   make race ARGS="--workloads 'matmul-*' --peers onnxruntime --rounds 5"
# Set PYTHON to an interpreter that has bench/requirements.txt, or one is made in .venv.

TARGET := $(or $(CARGO_TARGET_DIR),target)

ifndef PYTHON
PYTHON := .venv/bin/python
PEERS := peers
endif

CUDA_TOOLS := $(abspath $(TARGET))/cuda-tools
C := $(CC) -std=c11 -Wall -Wextra -Werror -Iruntime/c/include
C_PROFILE := debug
C_LIBRARIES := $(TARGET)/c/libopweld_runtime.a $(TARGET)/c/libopweld_runtime.so
STAND_IN := $(TARGET)/debug/libopweld_stand_in.so
STAGED = PYTHONPATH=$(abspath $(TARGET))/python $(PYTHON)

# Tests and benchmarks neither use nor fill the user's cache.
export OPWELD_CACHE_DIR := $(abspath $(TARGET))/cache
export HF_HUB_DISABLE_TELEMETRY := 1
# Packages are installed without bytecode, so each process would have to compile PyTorch anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: build demo test test-large test-emulator test-ptxas gpu-kit conformance bless race precision bandwidth minilm llvm
.PHONY: c header test-c stage-python install-python test-python test-wheel opinfo models torch-race heat-map
.PHONY: fuzz random-graphs scaling peers cuda-tools
.PHONY: test-oldest-torch test-gpu-kit estimates onnx-models decoding wheel package cores

# The command, as target/release/opweld.
build: llvm
	cargo build --release --bin opweld

# Compiles and runs a published model.
demo: build
	@scripts/demo $(TARGET)/release/opweld $(TARGET)/demo

# Every test and example. Once it has built, it needs no network and no Python. The tests on
# emulated CPUs are ignored until scripts/install-emulation has been run.
test: llvm
	cargo test --workspace
	$(TARGET)/debug/examples/compile_and_run $(TARGET)/classifier.owa
	$(TARGET)/debug/examples/run_artifact $(TARGET)/classifier.owa

# The node tests of the onnx package, through compiled code.
conformance: llvm $(PEERS)
	cargo build --workspace --bin opweld
	$(PYTHON) tests/onnx/conformance.py $(TARGET)/debug/opweld $(ARGS)

# The PTX emulator on what Triton, NVRTC and LLVM emit, against NumPy.
test-emulator: llvm cuda-tools
	cargo test --workspace --test driver --no-run
	TRITON_HOME=$(CUDA_TOOLS) $(CUDA_TOOLS)/bin/python -m pytest -q -p no:cacheprovider \
		tests/emulator/foreign --driver=$(TARGET)/debug/deps/libopweld_stand_in.so $(ARGS)

# The runtime as C libraries, in target/c. Each must stay under 3 MB.
c:
	cargo build --profile c --package opweld-c
	strip --strip-unneeded --remove-section=.llvmbc --remove-section=.llvmcmd $(C_LIBRARIES)
	test -z "$$(find $(C_LIBRARIES) -size +3000000c)"

header:
	OPWELD_BLESS=1 cargo test --workspace --test header

# The manual's C, the C example on the static library, and the C API's tests on the shared one.
# After `make c`, C_PROFILE=c tests those libraries.
test-c: llvm
	sed -n '/^```c$$/,/^```$$/{/^```/!p}' docs/*.md | $(C) -include opweld.h -fsyntax-only -xc -
	cargo build --workspace --lib --bin opweld
	$(TARGET)/debug/opweld compile examples/decode.ow -o $(TARGET)/decode.owa
	$(C) examples/decode.c $(TARGET)/$(C_PROFILE)/libopweld_runtime.a -lm -o $(TARGET)/decode
	$(TARGET)/decode $(TARGET)/decode.owa
	$(C) runtime/c/tests/api.c -L$(TARGET)/$(C_PROFILE) -lopweld_runtime -o $(TARGET)/c-api
	$(TARGET)/debug/opweld compile runtime/c/tests/positives.ow -o $(TARGET)/positives.owa
	$(TARGET)/debug/opweld compile runtime/c/tests/running_sum.ow --state auto -o $(TARGET)/running_sum.owa
	LD_LIBRARY_PATH=$(TARGET)/$(C_PROFILE) $(TARGET)/c-api $(addprefix $(TARGET)/,decode.owa positives.owa running_sum.owa)

# The Python package on the debug build, importable from target/python.
stage-python: llvm $(PEERS)
	scripts/stage-python $(PYTHON) $(TARGET)/python

# The Python package on the release build, installed beside the peers.
install-python: llvm $(PEERS)
	$(PYTHON) -m pip install --quiet .

test-python: stage-python
	$(STAGED) -m pytest --quiet $(ARGS)

# The same tests under the oldest PyTorch that is supported, which is another 6 GB to install.
test-oldest-torch:
	@scripts/install-python-packages frontends/python/tests/oldest-torch.txt $(TARGET)/oldest-torch
	$(MAKE) test-python PYTHON=$(TARGET)/oldest-torch/bin/python

# PyTorch's OpInfo samples, and published models, through torch.compile. Both take many minutes.
opinfo models: stage-python
	$(STAGED) frontends/python/tests/$@.py $(ARGS)

# A manylinux wheel, in target/wheels. It needs micromamba or conda.
wheel: $(PEERS)
	rm -rf $(TARGET)/wheels
	scripts/build-wheel $(PYTHON) $(TARGET)

# Runs MiniLM from that wheel, in a clean environment outside the checkout.
test-wheel: wheel
	scripts/test-wheel $(PYTHON) $(TARGET)/wheels/*.whl

# Packages each crate that can be published, and builds it from its package.
package: llvm
	cargo package $(addprefix --package opweld-,ir runtime codegen onnx driver c cli) --package opweld $(ARGS)

# Races the installed package's torch.compile back end against Inductor.
torch-race: install-python
	$(PYTHON) bench/torch_race.py $(ARGS)

# NVIDIA's assembler on every golden, for every GPU.
test-ptxas: llvm cuda-tools
	OPWELD_PTXAS=$$(find $(CUDA_TOOLS) -path '*/nvidia/cu*/bin/ptxas') \
		cargo test --workspace --test golden -- --quiet $(ARGS) ::ptxas::

# The tests past 2^31 and 2^32 elements. They take 9 GB of memory and a few minutes.
test-large: llvm
	cargo test --workspace --test suite large -- --ignored --test-threads 1

# Each loader under libFuzzer, for FUZZ_SECONDS. The corpus and what is found stay in target/fuzz.
FUZZ_SECONDS := 900
FUZZ_TARGETS := text onnx artifact
FUZZ := $(abspath $(TARGET))/fuzz
# The coverage that guides libFuzzer. With --target, build scripts and macros go without it.
FUZZ_FLAGS := --cfg fuzzing -Cpasses=sancov-module -Cllvm-args=-sanitizer-coverage-level=4 \
	$(addprefix -Cllvm-args=-sanitizer-coverage-,inline-8bit-counters pc-table trace-compares)
fuzz: $(FUZZ)/corpus
	for target in $(FUZZ_TARGETS); do \
		RUSTFLAGS="$(FUZZ_FLAGS)" cargo test --package opweld-fuzz --features libfuzzer-sys --test $$target \
			--target $$(rustc --print host-tuple) --target-dir $(FUZZ) -- $</$$target \
			-artifact_prefix=$(FUZZ)/$$target- -max_total_time=$(FUZZ_SECONDS) -timeout=10 \
			-rss_limit_mb=2048 $(ARGS) || exit; \
	done

$(FUZZ)/corpus: | llvm $(PEERS)
	cargo build --workspace --bin opweld
	$(PYTHON) tests/fuzz/seeds.py $(TARGET)/debug/opweld $@

# Random graphs on every back end. Each failure is shrunk and left in target/tmp.
SEEDS := 0..20000
random-graphs: llvm
	OPWELD_SEEDS=$(SEEDS) cargo test --workspace --test suite wild_graphs -- --nocapture

# Compile time and memory, for long graphs and for ones ten times as long.
scaling: build
	python3 bench/scaling.py $(TARGET)/release/opweld $(ARGS)

# Rewrites tests/golden: values from PyTorch and NumPy, fusion from the compiler.
bless: llvm $(PEERS)
	$(PYTHON) tests/golden/generate.py $(ARGS)
	OPWELD_BLESS=1 cargo test --workspace --test golden

# Races opweld against PyTorch, Inductor, ONNX Runtime and OpenVINO.
race: install-python
	cargo bench --package opweld-ceilings --no-run
	$(PYTHON) bench/race.py $(ARGS)

# Times LayerNorm's backward pass against PyTorch's at sizes around the powers of two, and draws it.
heat-map: install-python
	$(PYTHON) bench/heat_map.py $(ARGS)

# Measures what the precision policies gain, and what they do to MiniLM.
precision: build $(PEERS)
	$(PYTHON) bench/precision.py $(ARGS)

# Sets the cost model's estimate of each launch beside its time.
estimates: install-python
	$(PYTHON) bench/estimates.py $(ARGS)

# Compares every norm and pad, forward and backward, with the machine's memory bandwidth.
bandwidth: llvm
	cargo bench --package opweld-bandwidth -- $(ARGS)

# Fetches or makes published ONNX files, checks them against ONNX Runtime, and times both.
onnx-models: install-python
	$(PYTHON) bench/onnx_models.py $(ARGS)

# Races a 4-bit language model against llama.cpp, which it first builds, and ONNX Runtime GenAI.
decoding: install-python
	$(PYTHON) bench/decoding.py $(ARGS)

# Bounds the speed-up that 8, 32 and 64 cores could give.
cores: install-python
	$(PYTHON) bench/cores.py $(ARGS)

# Checks one MiniLM artifact against ONNX Runtime at many sizes.
minilm: build $(PEERS)
	$(PYTHON) bench/minilm.py $(ARGS)

# A folder to take to a machine with a GPU, which checks opweld there and races it.
gpu-kit: llvm $(PEERS)
	rm -rf $(TARGET)/gpu-kit-wheel
	$(PYTHON) -m pip wheel --quiet --no-deps --wheel-dir $(TARGET)/gpu-kit-wheel .
	cargo build --workspace --lib
	scripts/pack-gpu-kit $(TARGET)/gpu-kit $(STAND_IN) $(TARGET)/gpu-kit-wheel/*.whl

# A few cases of each of the kit's stages, on the debug build and the emulator.
test-gpu-kit: stage-python
	scripts/pack-gpu-kit $(TARGET)/test-gpu-kit $(STAND_IN)
	$(STAGED) $(TARGET)/test-gpu-kit/check.py --rehearse --quick

llvm:
	@scripts/install-llvm

peers:
	@scripts/install-python-packages bench/requirements.txt .venv

# NVIDIA's compilers and Triton, none of which needs a GPU.
cuda-tools:
	@scripts/install-python-packages tests/emulator/foreign/requirements.txt $(CUDA_TOOLS)
