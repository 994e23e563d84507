"""Measures GPT-2's perplexity on a text file, before and after ZeRO++'s 8-bit weight quantizer.

Nothing here mentions opkiln. With it installed, DeepSpeed's quantizer needs no compiler.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import deepspeed
import torch
import transformers
from deepspeed.runtime.zero.partition_parameters import CUDAQuantizer

TOKENS = 512
TOLERANCE = 0.02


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
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    device = deepspeed.get_accelerator().device_name()
    ids = tokenizer(text, truncation=True, max_length=TOKENS)["input_ids"]
    if len(ids) < 2:
        parser.error(f"{options.text} has nothing to predict")
    tokens = torch.tensor([ids], device=device)

    model: Any = transformers.AutoModelForCausalLM.from_pretrained(options.model)
    model = model.to(device, torch.float32)
    before = model(tokens, labels=tokens).loss.exp().item()
    quantizer = CUDAQuantizer()
    for param in model.parameters():
        if param.dim() > 1:  # ZeRO keeps small parameters whole, and never quantizes them.
            param.copy_(quantizer.dequantize(*quantizer.quantize(param)))
    after = model(tokens, labels=tokens).loss.exp().item()

    print(f"Perplexity: {before:.3f} before, {after:.3f} after ({after / before - 1:+.2%})")
    if not abs(after / before - 1) <= TOLERANCE:
        sys.exit(f"That is more than {TOLERANCE:.0%}.")


if __name__ == "__main__":
    main()
