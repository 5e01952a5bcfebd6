# shellcheck shell=bash
# Bash completion for lmsmith. Commands, flags and their choices are read from --help, so they cannot go stale.

_lmsmith() {
  local program=${COMP_WORDS[0]/#\~/$HOME} word=${COMP_WORDS[COMP_CWORD]} previous=${COMP_WORDS[COMP_CWORD - 1]} choices
  if ((COMP_CWORD == 1)); then
    choices="--help --version $("$program" --help 2>/dev/null | sed -nE '/^  lmsmith /d; s/^  ([a-z][-a-z]*) .*/\1/p')"
  elif [[ $word == -* ]]; then
    choices="--help $("$program" "${COMP_WORDS[1]}" --help 2>/dev/null | sed -nE 's/^  (--?[a-z][-a-z0-9]*).*/\1/p')"
  elif [[ $previous =~ ^--[-a-z0-9]+$ ]]; then
    # Help that opens with "a, b or c" lists the choices.
    choices=$("$program" "${COMP_WORDS[1]}" --help 2>/dev/null |
      sed -nE "s/^  $previous [A-Z]+ +(([^ ]+, )*[^ ]+) or ([-a-z0-9]+)( \(.*|[;:].*)?\$/\1 \3/p" | sed -E 's/,//g; s/[^ ]+:N//')
  fi
  mapfile -t COMPREPLY < <(compgen -W "${choices-}" -- "$word")
}

complete -o default -F _lmsmith lmsmith
