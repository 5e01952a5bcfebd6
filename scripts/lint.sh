#!/usr/bin/env bash
# Runs every formatter and linter, the quick ones first, and fails if any of them finds something.
#
#   scripts/lint.sh BUILD
set -euo pipefail
build=$(realpath "$1")
cd "$(dirname "$0")/.."
scripts/setup.sh lint python

python_tools=(ruff==0.17.8 mypy==2.5.0 nanobind==3.1.0)
venv=${XDG_CACHE_HOME:-$HOME/.cache}/lmsmith/lint
[[ -x $venv/bin/pip ]] || python3 -m venv "$venv"
"$venv/bin/pip" install --quiet "${python_tools[@]}"

files() { git ls-files -z --cached --others --exclude-standard -- "$@"; }
shell_scripts() { git grep -lzE --untracked '^(#!.*[ /](ba)?sh$|# shellcheck shell=)' -- ':!*.md' ':!*.cpp'; }

failed=()
run() {
  echo "-- $*"
  xargs -0 -r "$@" || failed+=("${1##*/}")
}
run clang-format-14 --dry-run --Werror < <(files '*.h' '*.cpp' '*.cu' '*.cuh')
run shellcheck < <(shell_scripts)
run "$venv/bin/ruff" check --quiet < <(files '*.py')
run "$venv/bin/ruff" format --check --quiet < <(files '*.py')
# The package has generated parts, so its types are checked once it is installed, by the interop tests.
run "$venv/bin/mypy" < <(files '*.py' ':!tests' ':!python')
# MinGW destroys a thread's variables after it has freed them, and the crash comes only now and then.
if git grep -nP --untracked '\bthread_local (?![\w:]+\* )' -- '*.h' '*.cpp' ':!src/platform/per_thread.h'; then
  failed+=("a search for thread_local objects, which must be os::per_thread,")
fi
echo "-- clang-tidy"
scripts/tidy.sh "$build" || failed+=(clang-tidy)
cmake -B "$build/extension" --log-level=ERROR -DSKBUILD=ON -DLMSMITH_CUDA=OFF -DLMSMITH_TESTS=OFF \
  -DPython_EXECUTABLE="$venv/bin/python" -Dnanobind_DIR="$("$venv/bin/python" -m nanobind --cmake_dir)"
scripts/tidy.sh "$build/extension" src/python/ || failed+=(clang-tidy)

if ((${#failed[@]} > 0)); then
  echo "error: ${failed[*]} found the faults above" >&2
  exit 1
fi
