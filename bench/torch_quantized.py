"""Times one row through an `nn.Linear` under the back end, with float32 and torchao's weights."""

import copy
import statistics
import time

import torch
from torchao import quantization
from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig

SHAPES = [(4096, 4096), (4099, 4001), (8192, 8192)]
CONFIGS = {
    "float32": None,
    "int8": quantization.Int8WeightOnlyConfig(),
    "int8 activations": quantization.Int8DynamicActivationInt8WeightConfig(),
    "float8": quantization.Float8WeightOnlyConfig(),
    "int4": PrototypeInt4WeightOnlyConfig(group_size=128),
}
CALLS = 60


def milliseconds(layer: torch.nn.Module, x: torch.Tensor, freeze: bool) -> float:
    torch._dynamo.reset()
    compiled = torch.compile(layer, backend="opweld", options={"freeze": freeze, "fallback": False})
    times = []
    for _ in range(CALLS):
        start = time.perf_counter()
        compiled(x)
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def main() -> None:
    torch.set_grad_enabled(False)
    print("| Outputs x inputs | Weights | ms | With `freeze`, ms |\n|---|---|--:|--:|")
    for outputs, inputs in SHAPES:
        floats = torch.nn.Linear(inputs, outputs)
        x = torch.randn(1, inputs)
        for name, config in CONFIGS.items():
            # PyTorch's int4 packing needs whole groups.
            if name == "int4" and inputs % config.group_size:
                continue
            layer = copy.deepcopy(floats)
            if config:
                quantization.quantize_(layer, config)
            plain, frozen = (milliseconds(layer, x, freeze) for freeze in (False, True))
            print(f"| {outputs}x{inputs} | {name} | {plain:.2f} | {frozen:.2f} |", flush=True)


if __name__ == "__main__":
    main()
