"""Races SmolLM2-135M in 4 bits against llama.cpp and ONNX Runtime GenAI.

It also gives the model's perplexity in each format, and checks the example's text against GenAI's.
"""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import common
import llama_cpp
from common import THREADS
from onnx_zoo import path_of, smollm_folder, tokens

# A turn times so many tokens, one after another.
TOKENS = 32
PROMPT = 128
ROOT = Path(__file__).parent.parent
TEXT = ROOT / "LICENSE-APACHE"


def seconds_of(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def feed(session: Any, ids: common.Array) -> Any:
    mask = np.ones((1, session.length + ids.shape[1]), np.int64)
    return session(input_ids=ids, attention_mask=mask)


def own_token_ms(module: Any, past: int) -> float:
    session = module.session()
    feed(session, tokens(10, 4000, 1, past))
    step = partial(feed, session, tokens(10, 4000, 1, 1))
    return 1e3 * sum(seconds_of(step) for _ in range(TOKENS)) / TOKENS


def own_prompt_ms(module: Any) -> float:
    prompt = tokens(10, 4000, 1, PROMPT)
    return 1e3 * statistics.median(
        seconds_of(lambda: feed(module.session(), prompt)) for _ in range(3)
    )


def genai_model(name: str) -> Any:
    import onnxruntime_genai

    config = onnxruntime_genai.Config(str(path_of(name).parent))
    options = {"session_options": {"intra_op_num_threads": THREADS}}
    config.overlay(json.dumps({"model": {"decoder": options}}))
    return onnxruntime_genai.Model(config)


def genai_generator(model: Any, length: int) -> Any:
    import onnxruntime_genai

    parameters = onnxruntime_genai.GeneratorParams(model)
    parameters.set_search_options(max_length=length + TOKENS + 1, do_sample=False)
    return onnxruntime_genai.Generator(model, parameters)


def genai_token_ms(model: Any, past: int) -> float:
    generator = genai_generator(model, past)
    generator.append_tokens(np.int32(tokens(10, 4000, past)))
    step = partial(generator.append_tokens, np.int32(tokens(10, 4000, 1)))
    return 1e3 * sum(seconds_of(step) for _ in range(TOKENS)) / TOKENS


def genai_prompt_ms(model: Any) -> float:
    prompt = np.int32(tokens(10, 4000, PROMPT))
    calls = [partial(genai_generator(model, PROMPT).append_tokens, prompt) for _ in range(3)]
    return 1e3 * statistics.median(map(seconds_of, calls))


def race(rounds: int) -> None:
    import opweld

    llama_cpp.prepare()
    genai = genai_model("smollm2-int4")
    options: dict[str, Any] = {"state": "auto", "last_position": "logits", "threads": THREADS}
    wide, narrow = (
        opweld.compile(path_of("smollm2-int4"), state_dtype=dtype, **options)
        for dtype in (None, "f16")
    )
    rows: dict[str, list[Callable[[], float]]] = {
        f"a token after {past:,}": [
            partial(llama_cpp.milliseconds, past=past, tokens=TOKENS),
            partial(genai_token_ms, genai, past),
            partial(own_token_ms, wide, past),
            partial(own_token_ms, narrow, past),
        ]
        for past in (128, 2048)
    }
    rows[f"a prompt of {PROMPT}"] = [
        partial(llama_cpp.milliseconds, past=0, prompt=PROMPT),
        partial(genai_prompt_ms, genai),
        partial(own_prompt_ms, wide),
        partial(own_prompt_ms, narrow),
    ]
    print("| ms | llama.cpp | GenAI | opweld | Speed-up | With an f16 cache | Speed-up |")
    print("| --- | --: | --: | --: | --: | --: | --: |")
    for name, contenders in rows.items():
        turns: list[list[float]] = []
        for _ in range(rounds):
            turns.append([])
            for contender in contenders:
                # The last one's threads spin for a while.
                time.sleep(0.1)
                turns[-1].append(contender())
        *peers, own, own_narrow = np.median(turns, axis=0)
        cells = [*peers, own, min(peers) / own, own_narrow, min(peers) / own_narrow]
        print(f"| {name} | {' | '.join(f'{cell:.3g}' for cell in cells)} |", flush=True)


def perplexities() -> None:
    import opweld
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(smollm_folder() / "tokenizer.json"))
    ids = np.array([tokenizer.encode(" ".join(TEXT.read_text().split())).ids[:1024]])
    print("\n| Model | Options | Perplexity |\n| --- | --- | --: |")
    choices: list[tuple[str, dict[str, Any]]] = [
        ("smollm2-f32", {}),
        ("smollm2-f32", {"state_dtype": "f16"}),
        ("smollm2-f32", {"quantize": "int8"}),
        ("smollm2-f32", {"precision": ["matmul=int8"]}),
        ("smollm2-f32", {"precision": "int8"}),
        ("smollm2-f32", {"quantize": "int4"}),
        ("smollm2-f32", {"quantize": "int4", "precision": ["matmul=int8"]}),
        ("smollm2-int4", {}),
    ]
    for name, options in choices:
        session = opweld.compile(path_of(name), state="auto", **options).session()
        logits = feed(session, ids)[0, :-1].astype(np.float64)
        losses = np.logaddexp.reduce(logits, 1) - logits[np.arange(len(logits)), ids[0, 1:]]
        print(f"| {name} | {options or ''} | {np.exp(losses.mean()):.2f} |", flush=True)


def check_example() -> None:
    from tokenizers import Tokenizer

    folder = path_of("smollm2-f32").parent
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    prompt = "The three laws of motion are"
    ids = tokenizer.encode(prompt).ids
    generator = genai_generator(genai_model("smollm2-f32"), len(ids))
    generator.append_tokens(np.int32(ids))
    for _ in range(TOKENS):
        generator.generate_next_token()
    expected = tokenizer.decode(list(generator.get_sequence(0))[len(ids) :])
    example = [ROOT / "examples/generate_text.py", folder, prompt, "--tokens", TOKENS]
    found = common.output_of(sys.executable, *example)
    if found.strip() != expected.strip():
        sys.exit(f"expected GenAI's {expected!r}, but the example wrote {found!r}")
    print(f"\nThe example writes GenAI's {TOKENS} tokens: {expected!r}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="how many turns each takes")
    parts = ["race", "perplexity", "example"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    options = parser.parse_args()
    common.keep_to_two_cores()
    print(f"{common.processor()}, {THREADS} threads\n")
    if "race" in options.parts:
        race(options.rounds)
    if "perplexity" in options.parts:
        perplexities()
    if "example" in options.parts:
        check_example()


if __name__ == "__main__":
    main()
