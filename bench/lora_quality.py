#!/usr/bin/env python3
"""Tunes one model on the same chats with lmsmith and with PEFT, and prints the validation losses that they end at.

  bench/lora_quality.py tinyshakespeare.txt

A chat is a short paragraph of the text, with the next as its reply. Both programs read the chats in one order, but
each tokenises them and starts its adapters in its own way. PEFT runs in fp32, and for NF4 on the values that
bitsandbytes gives. In FP8 a CPU rounds the same tensors as a GPU does, with the same scales.
"""

import argparse
import json
import random
import sys
import tempfile
from functools import cache
from pathlib import Path

import bitsandbytes.functional as bnb
import peft
import torch
import transformers
from harness import Failed, common_arguments, json_of, positive, print_table

VARIANTS = {
    "bf16": ["--precision", "bf16"],
    "nf4": ["--precision", "bf16", "--quantize", "nf4"],
    "fp8": ["--precision", "fp8"],
}
WARMUP = 2
LONGEST_CHAT = 200  # characters


def chats_in(text: str) -> list[str]:
    """As lines of JSON, shuffled."""
    paragraphs = text.strip().split("\n\n")
    lines = []
    for prompt, reply in zip(paragraphs[::2], paragraphs[1::2], strict=False):
        turns = {"system": "Go on.", "user": prompt.strip(), "assistant": reply.strip()}
        if all(turns.values()) and len(prompt + reply) <= LONGEST_CHAT:
            lines.append(json.dumps({"messages": [{"role": role, "content": turns[role]} for role in turns]}) + "\n")
    random.Random(0).shuffle(lines)
    return lines


def with_lmsmith(args: argparse.Namespace, variant: str, held_out: list[str], training: list[str]) -> float:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "held-out.jsonl").write_text("".join(held_out), "utf-8")
        (folder / "training.jsonl").write_text("".join(training), "utf-8")
        data = ["--data", folder / "training.jsonl", "--val", folder / "held-out.jsonl", "--no-shuffle"]
        model = ["--init", args.model, "--lora", args.rank, *VARIANTS[variant]]
        steps = ["--steps", args.steps, "--batch", args.batch, "--lr", args.lr, "--warmup", WARMUP]
        run = ["--val-every", args.steps, "--sample-every", 0, "--device", args.device, "--threads", args.threads]
        result = json_of(args.lmsmith, "train", *data, *model, *steps, *run, "--out", folder / "run", "--json")
        return float(result["val_loss"])


def with_peft(args: argparse.Namespace, nf4: bool, held_out: list[str], training: list[str]) -> tuple[float, float]:
    """The validation loss before and after."""
    torch.manual_seed(0)
    torch.set_num_threads(args.threads)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    base = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(args.device)
    for layer in base.base_model.modules():
        if nf4 and isinstance(layer, torch.nn.Linear):
            layer.weight.data = bnb.dequantize_4bit(
                *bnb.quantize_4bit(layer.weight.data, blocksize=64, quant_type="nf4")
            )
    model = peft.get_peft_model(base, peft.LoraConfig(r=args.rank, lora_alpha=args.rank, target_modules="all-linear"))

    def mean_loss(lines: list[str]) -> torch.Tensor:
        """Over the replies, up to the token that ends each."""
        losses = []
        for line in lines:
            messages = json.loads(line)["messages"]
            start = len(tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True, return_dict=False))
            ids = tokenizer.apply_chat_template(messages, return_dict=False)
            ids = torch.tensor(ids[: ids.index(tokenizer.eos_token_id, start) + 1], device=args.device)
            logits = model(ids[None, :-1], logits_to_keep=len(ids) - start, use_cache=False).logits[0]
            losses.append(torch.nn.functional.cross_entropy(logits, ids[start:], reduction="none"))
        return torch.cat(losses).mean()

    with torch.no_grad():
        before = mean_loss(held_out).item()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, args.lr, betas=(0.9, 0.95), weight_decay=0)
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, WARMUP, args.steps)
    for first in range(0, len(training), args.batch):
        mean_loss(training[first : first + args.batch]).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    with torch.no_grad():
        return before, mean_loss(held_out).item()


def main() -> None:
    parser = common_arguments(__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="default: %(default)s")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    for name, default in {"rank": 16, "steps": 24, "batch": 4, "held-out": 48}.items():
        parser.add_argument(f"--{name}", type=positive, default=default, help="default: %(default)s")
    parser.add_argument("--lr", type=float, default=1e-3, help="default: %(default)s")
    args = parser.parse_args()

    lines = chats_in(args.text.read_text("utf-8"))
    needed = args.held_out + args.steps * args.batch
    if len(lines) < needed:
        parser.error(f"{args.text} makes {len(lines)} chats, and these flags need {needed}")
    held_out, training = lines[: args.held_out], lines[args.held_out : needed]
    peer = cache(lambda nf4: with_peft(args, nf4, held_out, training))
    rows = []
    try:
        for variant in args.variants:
            ours = with_lmsmith(args, variant, held_out, training)
            before, theirs = peer(variant == "nf4")
            rows.append([variant, f"{before:.3f}", f"{theirs:.3f}", f"{ours:.3f}", f"{ours / theirs - 1:+.2%}"])
    except Failed as error:
        sys.exit(f"error: {error}")
    finally:  # what has been measured is worth printing
        print_table(["variant", "before", "PEFT", "lmsmith", "difference"], rows)


if __name__ == "__main__":
    main()
