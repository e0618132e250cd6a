#!/bin/sh
# Make runs/compose writable by the server, and owned by the owner of the checkout.
# Docker creates a missing bind mount with root as its owner, which only root can change.
set -eu
owner=$(stat -c %u "$0") group=$(stat -c %g "$0")

mkdir -p /runs/compose
if [ "$(stat -c %u /runs)" = 0 ]; then chown "$owner:$group" /runs; fi
chown "$owner:10001" /runs/compose
chmod 775 /runs/compose

# A new federation must not overwrite the results of the previous one.
cd /runs/compose
if [ ! -e /handover/test.parquet ] && [ -n "$(ls)" ]; then
  backup_directory=/runs/compose-$(date -r . +%Y%m%d-%H%M%S)
  mkdir -p "$backup_directory"
  chown "$owner:$group" "$backup_directory"
  mv --backup=numbered ./* "$backup_directory"
  echo "Moved the previous results to ${backup_directory#/}."
fi
