#!/usr/bin/env python3
"""Prints lmsmith's generation speed on the CPU beside llama.cpp's, with the same weights, type and threads.

The two take turns, and the fastest run of each counts. lmsmith's time includes sampling, and llama-bench's does not.
"""

import sys
import tempfile
from pathlib import Path

from harness import Failed, common_arguments, json_of, output_of, positive, print_table


def main() -> None:
    parser = common_arguments(__doc__)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--llama-bench", default="llama-bench", metavar="PROGRAM")
    parser.add_argument("--tokens", type=positive, default=128)
    parser.add_argument("--rounds", type=positive, default=3)
    args = parser.parse_args()

    rows = []
    for dtype in ["fp32", "bf16"]:
        with tempfile.TemporaryDirectory() as folder:
            gguf = Path(folder) / "model.gguf"
            output_of(args.lmsmith, "export", args.model, "--format", "gguf", "--dtype", dtype, "--out", gguf)
            sampling = ["--prompt", "Once", "--max-tokens", args.tokens, "--temperature", 0]
            machine = ["--device", "cpu", "--precision", dtype, "--threads", args.threads]
            peer_flags = ["-m", gguf, "-p", 0, "-n", args.tokens, "-t", args.threads, "-ngl", 0, "-r", 1, "-o", "json"]
            ours = theirs = 0.0
            for _ in range(args.rounds):
                generated = json_of(args.lmsmith, "generate", args.model, *sampling, *machine, "--json")
                if len(generated["ids"]) < args.tokens:
                    raise Failed(f"the model stopped after {len(generated['ids'])} tokens; lower --tokens")
                (peer,) = json_of(args.llama_bench, *peer_flags)
                ours, theirs = max(ours, generated["tok_per_s"]), max(theirs, peer["avg_ts"])
        rows.append([dtype, f"{ours:.1f}", f"{theirs:.1f}", f"{ours / theirs:.2f}x"])
    print(f"{args.model}, {args.tokens} tokens; {peer['cpu_info']}, {args.threads} threads", end="\n\n")
    print_table(["weights", "lmsmith tok/s", "llama.cpp tok/s", "ratio"], rows)


if __name__ == "__main__":
    try:
        main()
    except Failed as error:
        sys.exit(f"error: {error}")
