#!/usr/bin/env bash
# Installs the package, translates with T5-large drafted by T5-small, and compares with plain
# decoding. Flags are passed on to `speculative generate`.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
activate

# A flag takes one value, so the user's own prefix replaces this one.
[[ " $*" == *" --prefix"* ]] || set -- --prefix "translate English to German: " "$@"
exec speculative generate --gin_file=pairs/t5_large_small.gin --gin.generate.batch_size=1 \
  --compare "$@" \
  "The committee will meet again next week to discuss the new budget." \
  "Scientists have found that the ice in the Arctic is melting faster than they had expected." \
  "She missed the last train, so she had to spend the night in a small hotel near the station." \
  "The government wants to build more houses, but many cities say that they do not have the money." \
  "If you have any questions about your order, please write to us or call our office in Berlin."
