#!/usr/bin/env bash
# Packs a finished build into BUILD/lmsmith-bundle.tar.xz: the program, its modules, the test programs and the libraries
# that they need, stripped and able to run from any folder. The host supplies CUDA, NCCL and MPI.
#
#   scripts/bundle.sh [--no-tests] BUILD
set -euo pipefail
shopt -s nullglob

readonly limit=$((40 << 20))
readonly from_host='^(ld-linux|lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+)\.so|lib(cu|nv|nccl|mpi))'

tests=true
if [[ ${1-} == --no-tests ]]; then tests=false && shift; fi
if (($# != 1)) || [[ ! -f $1/CMakeCache.txt ]]; then
  echo "usage: $0 [--no-tests] BUILD, where BUILD is a CMake build folder" >&2
  exit 2
fi
build=$(realpath "$1")
"$(dirname "$0")/setup.sh" package

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
bundle=$scratch/lmsmith-bundle

# Copies a program or library to a path in the bundle, and then the libraries that it needs.
add() {
  local from=$1 to=$bundle/$2 library
  mkdir -p "$(dirname "$to")"
  strip --strip-unneeded -o "$to" "$from"
  patchelf --set-rpath "\$ORIGIN/lib:\$ORIGIN/../lib:/usr/local/cuda/lib64" "$to"
  for library in $(patchelf --print-needed "$from"); do
    [[ $library =~ $from_host || -e $bundle/lib/$library ]] ||
      add "$(ldd "$from" | awk -v name="$library" '$1 == name { print $3 }')" "lib/$library"
  done
}

files=("$build"/lmsmith "$build"/modules/*.so)
if $tests; then files+=("$build"/tests/*_tests); fi
for file in "${files[@]}"; do
  [[ $file == */lmsmith-arrow.so ]] || add "$file" "${file#"$build"/}" # Apache Arrow would take a third of the limit
done
"$(dirname "$0")/licences.sh" "$bundle/licences" "$bundle"/lib/*

archive=$build/lmsmith-bundle.tar.xz
tar -C "$scratch" -c lmsmith-bundle | xz -2 --threads=0 >"$archive"
size=$(stat -c %s "$archive")
echo "$archive: $(numfmt --to=iec-i --suffix=B "$size")"
if ((size > limit)); then
  echo "error: the bundle is over $((limit >> 20)) MiB; --no-tests makes it smaller" >&2
  exit 1
fi
