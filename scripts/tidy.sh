#!/usr/bin/env bash
# Runs clang-tidy on every source that BUILD compiles, or on those whose path matches PATTERN. A clean result is
# remembered under a hash of the tool, its settings, the flags and every file read, so a rerun checks only what changed.
#
#   scripts/tidy.sh BUILD [PATTERN]
set -euo pipefail
build=$(realpath "$1")
cd -P "$(dirname "$0")/.."

export clang_version=${CLANG_VERSION:-22}
export cache=${XDG_CACHE_HOME:-$HOME/.cache}/lmsmith/tidy
settings=$("clang-tidy-$clang_version" --version | grep version; cat .clang-tidy tests/.clang-tidy)
nvcc=$(sed -n 's/^CMAKE_CUDA_COMPILER:[A-Z]*=//p' "$build/CMakeCache.txt")
export build settings cuda=${nvcc%/bin/nvcc}

# Takes a source and its compile command, of which clang needs only the macros and the include paths.
check() {
  set -euo pipefail
  local source=$1 words flags=(-w) files key output
  eval "words=($2)"
  for ((i = 0; i < ${#words[@]}; i++)); do
    case ${words[i]} in
      -isystem | -include) flags+=("${words[i]}" "${words[++i]}") ;;
      -isystem=*) flags+=(-isystem "${words[i]#*=}") ;;
      -D* | -I* | -std=* | -march=*) flags+=("${words[i]}") ;;
    esac
  done
  local config=.clang-tidy
  [[ $source != "$build"/tests/* && $source != "$PWD"/tests/* ]] || config=tests/.clang-tidy
  if [[ $source == *.cu ]]; then
    flags+=(-x cuda --cuda-host-only --cuda-path="$cuda" --cuda-gpu-arch=sm_90a -isystem "$cuda/include/cccl")
  fi

  # shellcheck disable=SC2162 # read must undo the escapes in the list of dependencies
  read -a files < <("clang++-$clang_version" "${flags[@]}" -M -MT all "$source")
  key=$({ echo "$settings $source ${flags[*]}" && cat "${files[@]:1}"; } | LC_ALL=C sed "s|$build/||g; s|$PWD/||g" | sha1sum)
  key=$cache/${key%% *}
  if [[ ! -e $key ]] && ! output=$("clang-tidy-$clang_version" --quiet --config-file=$config "$source" -- "${flags[@]}" 2>&1); then
    echo "$output"
    return 1
  fi
  touch "$key"
}
export -f check

mkdir -p "$cache"
find "$cache" -type f -mtime +30 -delete
# Of the CPU kernels' units, which differ only in the instruction set, one is enough.
jq --join-output --arg pattern "${2-}" '
    unique_by(.file | sub("cpu-[a-z0-9]+_module"; ""))[] | select(.file | test($pattern)) | .file + "\u0000" + .command + "\u0000"' "$build/compile_commands.json" |
  xargs -0 -r -n 2 -P "${JOBS:-$(nproc)}" bash -c 'check "$@"' check
