# Sourced by the other scripts: makes the project's virtual environment, once, and activates it.
# PYTHON chooses the interpreter and VENV the folder.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

# make_environment FOLDER NAME PIP_ARGUMENTS...: installs again only when the request has changed.
make_environment() {
  local folder=$1 stamp=$1/.installed-$2 python=${PYTHON:-python3} wanted
  shift 2
  wanted="$* $(cksum <"$root/setup.py")"
  [[ -f $stamp && $(<"$stamp") == "$wanted" ]] && return
  if [[ ! -x $folder/bin/pip ]]; then
    if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
      echo "error: $python is not Python 3.11 or later; name one in PYTHON." >&2
      exit 1
    fi
    "$python" -m venv "$folder"
  fi
  echo "Installing into $folder ..." >&2
  "$folder/bin/python" -m pip install --quiet "$@" >&2
  echo "$wanted" >"$stamp"
}

# activate [EXTRA]
activate() {
  local folder=${VENV:-$root/.venv}
  make_environment "$folder" "${1:-base}" --editable "$root${1:+[$1]}"
  export PATH=$folder/bin:$PATH
}
