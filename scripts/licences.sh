#!/usr/bin/env bash
# Copies into FOLDER the licence of each Debian package that has one of these shared libraries.
#
#   scripts/licences.sh FOLDER LIBRARY...
set -euo pipefail
folder=${1:?give a folder}
shift

for library in "$@"; do
  name=$(basename "$library" | sed -E 's/(-[0-9a-f]{8})?\.so.*//') # auditwheel adds a hash
  for package in $(dpkg-query --search "/*/$name.so.*" 2>/dev/null | cut -d: -f1 | sort -u); do
    install -D -m 644 "/usr/share/doc/$package/copyright" "$folder/$package/copyright"
  done
done
