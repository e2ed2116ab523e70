#!/usr/bin/env bash
# Runs the first tier of the tests, or with --all both tiers. Tests that need a GPU run if there is one.
#   launch/test.sh [--all] [pytest's arguments]
set -euo pipefail
source "$(dirname "$0")/environment.sh" "[dev]"
markers="not second_tier"
if [ "${1:-}" = --all ]; then
    markers=""
    shift
fi
# Many tests start Python, which would compile the sources each time if it may not write bytecode.
python -m compileall -q dist_pref tests
# A file's tests share their runs, so each file stays on one worker. In their own order, the slow files come first.
OMP_NUM_THREADS=1 python -m pytest -q --numprocesses 2 --dist loadfile --no-loadscope-reorder -m "$markers" "$@"
