"""What the side-by-side scripts share: running a program, and printing a table."""

import argparse
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any


class Failed(Exception):
    """A program could not be run, or ended with an error."""


def common_arguments(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--lmsmith", default=Path(__file__).parent.parent / "build/lmsmith", help="the program")
    parser.add_argument("--threads", type=positive, default=len(os.sched_getaffinity(0)), help="on the CPU, for all")
    return parser


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("use 1 or more")
    return int(text)


def output_of(*command: object) -> str:
    words = [str(word) for word in command]
    print("$", shlex.join(words), file=sys.stderr)
    try:
        done = subprocess.run(words, capture_output=True, text=True, errors="replace", check=False)
    except OSError as error:
        raise Failed(f"cannot run {words[0]}: {error.strerror}") from error
    if done.returncode != 0:
        reason = (done.stderr.strip() or done.stdout.strip()).splitlines()[-1:]
        raise Failed(f"{words[0]} ended with status {done.returncode}: {''.join(reason)}")
    return done.stdout


def json_of(*command: object) -> Any:
    return json.loads(output_of(*command))


def print_table(heading: list[str], rows: list[list[str]]) -> None:
    """As Markdown that also reads well in a terminal."""
    widths = [max(map(len, column)) for column in zip(heading, *rows, strict=True)]
    for row in [heading, ["-" * width for width in widths], *rows]:
        print("|", " | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)), "|")
