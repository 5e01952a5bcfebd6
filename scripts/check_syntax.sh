#!/usr/bin/env bash
# Has BUILD's compiler check every C++ source, or those whose path matches PATTERN, without generating code.
#
#   scripts/check_syntax.sh BUILD [PATTERN]
set -euo pipefail
cd "$1"
# Of the CPU kernels' units, which differ only in the instruction set, one is enough.
jq --join-output --arg pattern "${2-}" '
    unique_by(.file | sub("cpu-[a-z0-9]+_module"; ""))[] | select(.file | test("\\.c[px]{2}$") and test($pattern))
    | .command + " -fsyntax-only\u0000"' compile_commands.json | xargs -0 -n 1 -P "${JOBS:-$(nproc)}" sh -c
