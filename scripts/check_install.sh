#!/usr/bin/env bash
# usage: scripts/check_install.sh wheel|git
# Installs the last commit into an empty environment outside the checkout, and uses it there.
# PYTHON chooses the interpreter.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH
export SPECULATIVE_CACHE=$work/cache

"${PYTHON:-python3}" -m venv venv
package=git+file://$root
if [[ ${1:-wheel} == wheel ]]; then
  venv/bin/pip wheel --quiet --no-deps "$package"
  package=$(echo speculative-*.whl)
fi
venv/bin/pip install --quiet "$package"
if venv/bin/pip list --format=freeze | grep -Ei '^(tensorflow|torch)'; then
  echo "error: the base install must have neither." >&2
  exit 1
fi

translate() {
  venv/bin/speculative generate --gin_file=pairs/t5_base_small.gin --target google-t5/t5-small \
    --draft copy --kernels native "translate English to German: The house is wonderful." |
    grep -Fx "Das Haus ist wunderbar."
}
translate
HF_HUB_OFFLINE=1 translate
# As T5X's programs find the adapter's gin file.
venv/bin/python -c '
import importlib.util  # Gin uses it without importing it.
from gin import resource_reader as reader
path = "speculative/configs/t5x/speculative.gin"
assert reader.system_path_file_exists(path) and reader.system_path_reader(path).read()'
venv/bin/speculative reproduce table1 --output_dir paper
grep -Fx "0.9,10,1.60,6.86" paper/table1.csv
echo "The ${1:-wheel} install works on $(venv/bin/python --version)."
