"""Fine-tunes SmolLM2 with LoRA under DeepSpeed ZeRO-2, patched by opkiln and then unpatched.

The one line that differs between the two runs is `opkiln.transformers.patch(model)`.
"""

import argparse
import os
import sys
from pathlib import Path
from typing import Any

import deepspeed
import peft
import torch
import transformers

import opkiln.transformers

BATCH_SIZE, CONTEXT = 10, 64
TOLERANCE = 0.01  # Of the loss. The two runs round to bfloat16 in different places.


def train(name: str, batch: torch.Tensor, steps: int, is_patched: bool) -> list[float]:
    torch.manual_seed(0)
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    if is_patched:
        print(opkiln.transformers.patch(model))
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear"))
    config = {
        "train_batch_size": len(batch),
        "optimizer": {"type": "AdamW", "params": {"lr": 5e-4}},
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 5e6},
        "bf16": {"enabled": True},
    }
    engine, *_ = deepspeed.initialize(model=model, config=config)
    batch, losses = batch.to(engine.device), []
    for _ in range(steps):
        loss = engine(input_ids=batch, labels=batch, use_cache=False).loss
        engine.backward(loss)
        engine.step()
        losses.append(loss.item())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 file, of which the start is learned")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder"
    )
    parser.add_argument("--steps", type=int, default=4)
    options = parser.parse_args()
    if options.steps < 2:
        parser.error("it takes at least two steps to see the loss fall")
    try:
        text = options.text.read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read {options.text} as UTF-8 text: {error}")
    needed, tokenizer = (
        BATCH_SIZE * CONTEXT,
        transformers.AutoTokenizer.from_pretrained(options.model),
    )
    tokens = tokenizer(text, truncation=True, max_length=needed)["input_ids"]
    if len(tokens) < needed:
        parser.error(f"{options.text} has {len(tokens)} tokens, and this needs {needed}")
    batch = torch.tensor(tokens).view(BATCH_SIZE, CONTEXT)

    os.environ.setdefault("LOCAL_RANK", "0")  # One process, so no launcher and no port.
    backend = deepspeed.get_accelerator().communication_backend_name()
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group(backend, store=store, rank=0, world_size=1)
    losses, expected = (train(options.model, batch, options.steps, it) for it in (True, False))
    torch.distributed.destroy_process_group()

    print(f"{'step':>4}  {'patched':>9}  {'unpatched':>9}")
    for step, (loss, reference) in enumerate(zip(losses, expected, strict=True), start=1):
        print(f"{step:4}  {loss:9.4f}  {reference:9.4f}")
    if not losses[-1] < losses[0]:
        sys.exit("The loss did not fall.")
    if not all(abs(a - b) <= TOLERANCE * b for a, b in zip(losses, expected, strict=True)):
        sys.exit(f"The two runs differ by more than {TOLERANCE:.0%}.")


if __name__ == "__main__":
    main()
