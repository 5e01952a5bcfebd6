#!/usr/bin/env python3
"""Prints the speed of `lmsmith prepare` beside tiktoken's, with GPT-2's tokenizer on the same text and threads.

The two take turns, and the fastest run of each counts. lmsmith's time is the whole command, with loading the tokenizer
and syncing the shards; tiktoken's is encoding alone, on text that is already in memory. The ids must be the same.
"""

import array
import gzip
import json
import resource
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from harness import Failed, common_arguments, output_of, positive, print_table

T = TypeVar("T")
PATTERN = r"""'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s"""  # GPT-2's, made quick
BATCH_CHARACTERS = 100_000


def timed(work: Callable[[], T]) -> tuple[tuple[float, float], T]:
    """Seconds on the clock and on the processor, and the result."""

    def clocks() -> tuple[float, float]:
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        return time.perf_counter(), time.process_time() + children.ru_utime + children.ru_stime

    before, result, after = clocks(), work(), clocks()
    return (after[0] - before[0], after[1] - before[1]), result


def peer_from(tokenizer_json: Path) -> Any:
    import tiktoken

    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    byte_of = {chr(byte): byte for byte in printable} | {chr(256 + i): byte for i, byte in enumerate(others)}
    vocab = json.loads(tokenizer_json.read_bytes())["model"]["vocab"]
    ranks = {bytes(map(byte_of.__getitem__, token)): rank for token, rank in vocab.items() if rank < 50256}
    return tiktoken.Encoding("gpt2", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens={})


def batches(text: str) -> list[str]:
    """Cut after a full stop that ends a line, which changes no id, so that tiktoken can use its threads."""
    parts, start = [], 0
    while start < len(text):
        end = text.find(".\n", start + BATCH_CHARACTERS) + 1 or len(text)
        parts.append(text[start:end])
        start = end
    return parts


def main() -> None:
    parser = common_arguments(__doc__)
    parser.add_argument("--corpus", type=Path, default="/usr/share/dictd/gcide.dict.dz", help="from dict-gcide")
    parser.add_argument("--rounds", type=positive, default=3)
    args = parser.parse_args()
    if not args.corpus.is_file():
        raise Failed(f"{args.corpus} is missing; install dict-gcide, or give --corpus")

    with tempfile.TemporaryDirectory() as folder:
        text, large, out = (Path(folder) / name for name in ["text.txt", "large.txt", "out"])
        unpack: Any = gzip.open if args.corpus.suffix in {".gz", ".dz"} else open
        with unpack(args.corpus, "rt", encoding="utf-8", errors="ignore") as source, text.open("w") as valid:
            shutil.copyfileobj(source, valid)  # tiktoken takes only valid UTF-8
        with large.open("wb") as copies:
            for _ in range(10):
                with text.open("rb") as copy:
                    shutil.copyfileobj(copy, copies)

        def prepare(path: Path) -> None:
            flags = ["--tokenizer", "gpt2", "--val-fraction", 0, "--threads", args.threads]
            output_of(args.lmsmith, "prepare", path, *flags, "--out", out)

        prepare(large)  # first, since a child's peak memory is at least what its parent held
        peak_megabytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e6

        peer, parts = peer_from(out / "tokenizer.json"), batches(text.read_text())
        ours, theirs = [], []
        for _ in range(args.rounds):
            shutil.rmtree(out)
            ours.append(timed(lambda: prepare(text))[0])
            seconds, expected = timed(lambda: peer.encode_ordinary_batch(parts, num_threads=args.threads))
            theirs.append(seconds)
        ids = array.array("H", b"".join(shard.read_bytes()[1024:] for shard in sorted(out.glob("*.bin"))))
        if ids[1:] != array.array("H", (token for part in expected for token in part)):
            raise Failed("lmsmith's ids differ from tiktoken's")
        megabytes = text.stat().st_size / 1e6

    print(f"{args.corpus.name}, {megabytes:.1f} MB, {len(ids):,} tokens; {args.threads} threads", end="\n\n")
    rows = []
    for i, measure in enumerate(["clock", "processor"]):
        mine, peers = (min(run[i] for run in runs) for runs in (ours, theirs))
        rows.append([measure, f"{mine:.2f}", f"{peers:.2f}", f"{peers / mine:.1f}x"])
    print_table(["seconds", "lmsmith", "tiktoken", "ratio"], rows)
    print(f"\npeak memory of lmsmith on ten times that text: {peak_megabytes:.0f} MB")


if __name__ == "__main__":
    try:
        main()
    except Failed as error:
        sys.exit(f"error: {error}")
