"""Checks published models against eager PyTorch, with no fallback. It downloads about 1 GB."""

import copy
import sys

import opweld
import timm
import torch
import transformers
from torch._dynamo.utils import counters

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
GPT2 = "distilbert/distilgpt2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def compiled(model, **options):
    return torch.compile(model, backend="opweld", options={"fallback": False, **options})


def error(found, expected):
    return float((found.double() - expected.double()).norm() / expected.double().norm())


def language_model(name):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def resnet():
    return timm.create_model("resnet18.a1_in1k", pretrained=True)


def tokens(batch, length):
    return torch.randint(1000, 30000, (batch, length))


def forward_error(model, inputs, pick):
    """The worst over the inputs, whose second has other sizes, with and without freezing."""
    errors = []
    with torch.no_grad():
        for freeze in (False, True):
            torch._dynamo.reset()
            ours = compiled(model.eval(), freeze=freeze)
            errors += [error(pick(ours(*x)), pick(model(*x))) for x in inputs]
    return max(errors)


def step_error(model, batch, loss):
    """The error of a training step's gradients or buffers against float64, over eager's.

    Eager's own is about 2e-5. A last bit that flips a ReLU multiplies either's by hundreds, so
    this takes the median of several batches.
    """

    def step(dtype, wrap, inputs):
        own = copy.deepcopy(model).to(dtype)
        loss(wrap(own), inputs, dtype).backward()
        gradients = torch.cat([p.grad.flatten() for p in own.parameters()])
        buffers = [b.flatten() for b in own.buffers() if b.is_floating_point()]
        torch.optim.SGD(own.parameters(), lr=1e-3).step()
        return [gradients, torch.cat(buffers)] if own.training else [gradients]

    ratios = []
    for inputs in (batch() for _ in range(5)):
        exact, eager = (
            step(dtype, lambda m: m, inputs) for dtype in (torch.float64, torch.float32)
        )
        ours = step(torch.float32, compiled, inputs)
        ratios.append(
            [error(o, x) / error(e, x) for o, e, x in zip(ours, eager, exact, strict=True)]
        )
        print("  times eager's error:", *(f"{ratio:.2f}" for ratio in ratios[-1]))
    return float(torch.tensor(ratios).median(0).values.max()), 3


def minilm():
    mask = (torch.arange(24) < torch.tensor([[24], [9], [17]])).long()
    inputs = [(tokens(2, 16), mask[:2, :16]), (tokens(3, 24), mask)]
    model = transformers.AutoModel.from_pretrained(MINILM)
    return forward_error(model, inputs, lambda y: y.last_hidden_state), 1e-5


def distilgpt2():
    inputs = [(tokens(1, 16),), (tokens(1, 24),)]
    return forward_error(language_model(GPT2), inputs, lambda y: y.logits), 1e-5


def smollm():
    return forward_error(language_model(SMOLLM), [(tokens(1, 16),)], lambda y: y.logits), 1e-5


def resnet18():
    inputs = [(torch.randn(1, 3, 224, 224),), (torch.randn(2, 3, 96, 128),)]
    return forward_error(resnet(), inputs, lambda y: y), 1e-5


def distilgpt2_step():
    # In evaluation mode, because dropout's random numbers are not PyTorch's.
    model = language_model(GPT2).eval()
    return step_error(model, lambda: tokens(2, 16), lambda own, ids, _: next_token_loss(own, ids))


def next_token_loss(model, ids):
    """The model's own would round float64 logits to float32."""
    logits = model(ids).logits[:, :-1]
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())


def resnet18_step():
    def batch():
        return torch.randn(4, 3, 64, 64), torch.randint(1000, (4,))

    def loss(model, inputs, dtype):
        return torch.nn.functional.cross_entropy(model(inputs[0].to(dtype)), inputs[1])

    return step_error(resnet().train(), batch, loss)


def generation():
    """The share of tokens that differ, with a growing cache and with a static one."""
    model, tokenizer = language_model(SMOLLM), transformers.AutoTokenizer.from_pretrained(SMOLLM)
    prompt = tokenizer("The three primary colours are", return_tensors="pt")
    settings = {"max_new_tokens": 20, "min_new_tokens": 20, "do_sample": False}
    expected, forward, differences = model.generate(**prompt, **settings), model.forward, []
    for cache in ("dynamic", "static"):
        torch._dynamo.reset()
        counters.clear()
        model.forward = compiled(forward)
        found = model.generate(**prompt, **settings, cache_implementation=cache)
        graphs = counters["stats"]["unique_graphs"]
        print(f"  {cache} cache, {graphs} graphs: {tokenizer.decode(found[0])!r}")
        differences.append(float((found != expected).float().mean()) if graphs <= 3 else 1)
    return max(differences), 0


CHECKS = [minilm, distilgpt2, smollm, resnet18, distilgpt2_step, resnet18_step, generation]

if __name__ == "__main__":
    failed = False
    for check in CHECKS:
        if check.__name__ in sys.argv or len(sys.argv) == 1:
            torch.manual_seed(0)
            before = opweld.stats()
            found, limit = check()
            compiles, seconds = (opweld.stats()[key] - before[key] for key in before)
            print(
                f"{check.__name__}: error {found:.1e} (limit {limit:.1e}), "
                f"{compiles} graphs compiled in {seconds:.1f} s",
                flush=True,
            )
            failed |= not found <= limit
    sys.exit(failed)
