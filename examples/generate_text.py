"""Continues a text with a language model, taking the likeliest token each time."""

import argparse
import json
from collections.abc import Iterator
from itertools import islice, takewhile
from pathlib import Path

import numpy as np
import opweld
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream


def generate(module: opweld.Module, prompt: list[int]) -> Iterator[int]:
    session = module.session()
    new = prompt
    while True:
        total = session.length + len(new)
        inputs = {"input_ids": np.array([new]), "attention_mask": np.ones((1, total), np.int64)}
        if "position_ids" in module.inputs:
            inputs["position_ids"] = np.arange(session.length, total)[None]
        new = [int(session(**inputs).argmax())]
        yield new[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="it has model.onnx and the tokenizer's files")
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=64, help="the most to add")
    parser.add_argument("--quantize", help="a format for the weights, such as int8")
    options = parser.parse_args()

    tokenizer = Tokenizer.from_file(str(options.folder / "tokenizer.json"))
    module = opweld.compile(
        options.folder / "model.onnx",
        state="auto",
        last_position="logits",
        quantize=options.quantize,
    )
    config = json.loads((options.folder / "tokenizer_config.json").read_bytes())
    end = tokenizer.token_to_id(config["eos_token"])
    tokens = generate(module, tokenizer.encode(options.prompt).ids)
    # A character may take several tokens.
    stream = DecodeStream(skip_special_tokens=True)
    for token in islice(takewhile(lambda token: token != end, tokens), options.tokens):
        print(stream.step(tokenizer, token) or "", end="", flush=True)
    print()


if __name__ == "__main__":
    main()
