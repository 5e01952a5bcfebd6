#!/usr/bin/env python3
"""Trains each family with and without ternary layers, under each optimizer, and prints what each costs and reaches.

  bench/low_bit.py /usr/share/dictd/gcide.dict.dz

The text is read as bytes and split 90/5/5. Speed and memory are `lmsmith bench`'s for the same flags.
"""

import argparse
import sys
import tempfile
from itertools import product

from harness import Failed, common_arguments, json_of, positive, print_table

FAMILIES = ["gpt2", "rwkv7", "rwkvx"]
RECIPES = [*product([False], ["adamw", "muon", "sr4"]), *product([True], ["adamw", "muon", "sr4", "sr4w"])]
SHAPE = {"layers": 3, "width": 512, "seq": 512, "batch": 64}


def row(args: argparse.Namespace, family: str, ternary: bool, optimizer: str) -> list[str]:
    step = ["--model", family, "--opt", optimizer, "--device", args.device, "--threads", args.threads, "--json"]
    step += [word for name in SHAPE for word in (f"--{name}", getattr(args, name))] + ["--ternary"] * ternary
    rate = args.muon_lr if optimizer == "muon" else args.lr
    data = ["--data", args.data, "--raw", "--split", "90/5/5", "--val-tokens", args.val_tokens]
    run = ["--steps", args.steps, "--lr", rate, "--val-every", args.steps, "--sample-every", 0]
    with tempfile.TemporaryDirectory() as out:
        trained = json_of(args.lmsmith, "train", *step, *data, *run, "--out", out)
    timed = json_of(args.lmsmith, "bench", *step, "--vocab", 256)
    return [
        f"`{family}`",
        "yes" if ternary else "",
        f"`{optimizer}`",
        f"{trained['val_bpb']:.3f}",
        f"{round(timed['tok_per_s'], -2):,.0f}",
        f"{timed['peak_device_bytes'] / 2**20:,.0f}",
        f"{timed['optimizer_bytes'] / timed['parameters']:.2f}",
    ]


def main() -> None:
    parser = common_arguments(__doc__)
    parser.add_argument("data", help="a text")
    parser.add_argument("--families", nargs="+", default=FAMILIES, metavar="NAME")
    parser.add_argument("--device", default="auto")
    for name, default in (SHAPE | {"steps": 1530, "val-tokens": 2_000_000}).items():
        parser.add_argument(f"--{name}", type=positive, default=default, help="default: %(default)s")
    parser.add_argument("--lr", type=float, default=2e-3, help="for all but Muon (default: %(default)s)")
    parser.add_argument("--muon-lr", type=float, default=0.015, help="default: %(default)s")
    args = parser.parse_args()
    rows = []
    try:
        for family, recipe in product(args.families, RECIPES):
            rows.append(row(args, family, *recipe))
    except Failed as error:
        sys.exit(f"error: {error}")
    finally:  # what has been measured is worth printing
        print_table(["model", "ternary", "optimizer", "bits per byte", "tok/s", "peak MiB", "state, B a weight"], rows)


if __name__ == "__main__":
    main()
