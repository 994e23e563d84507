"""Measures GPT-2's perplexity on a text file, before and after its linear layers go to 6 bits."""

import argparse
from pathlib import Path
from typing import Any

import torch
import transformers

import opkiln.nn

TOKENS = 512


def described(model: torch.nn.Module, tokens: torch.Tensor) -> str:
    perplexity = model(tokens, labels=tokens).loss.exp().item()
    size = sum(each.nbytes for each in (*model.parameters(), *model.buffers()))
    return f"perplexity {perplexity:.3f} in {size / 1e6:.0f} MB"


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 file, of which the start is read")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    options = parser.parse_args()
    try:
        text = options.text.read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read {options.text} as UTF-8 text: {error}")
    ids = transformers.AutoTokenizer.from_pretrained(options.model).encode(text)[:TOKENS]
    if len(ids) < 2:
        parser.error(f"{options.text} has nothing to predict")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokens = torch.tensor([ids], device=device)
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(options.model)
    model = model.to(device, torch.float16)
    print("float16:", described(model, tokens))
    print("FP6:", described(opkiln.nn.convert_to_fp6(model), tokens))


if __name__ == "__main__":
    main()
