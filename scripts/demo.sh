#!/usr/bin/env bash
# Trains a small model on real text for about a minute, and prints what it writes.
#
#   scripts/demo.sh PROGRAM
set -euo pipefail
program=$1

show() {
  echo "+ ${*@Q}" | sed -E "s/'([-_./[:alnum:]]+)'/\1/g" >&2
  "$@"
}

scripts/setup.sh demo
if [[ -r /usr/share/dictd/gcide.dict.dz ]]; then
  data=(/usr/share/dictd/gcide.dict.dz) run=runs/demo prompt='Language \Lan"guage\, n.'
else
  echo "The dictionary is not here, so the model learns from licences and this project's manual instead."
  mapfile -t data < <(find /usr/share/common-licenses docs README.md -type f 2>/dev/null | sort)
  run=runs/demo-licences prompt='You may'
fi

show "$program" train --data "${data[@]}" --out "$run"
show "$program" generate "$run" --prompt "$prompt" --max-tokens 400
