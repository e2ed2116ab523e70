#!/usr/bin/env bash
# Runs the tests; those that need a GPU run if there is one. Arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/environment.sh" "[dev]"
# Many tests start Python, which would compile the sources each time if it may not write bytecode.
python -m compileall -q dist_pref tests
# A file's tests share their launches, so each file stays on one worker.
OMP_NUM_THREADS=1 python -m pytest -q --numprocesses 2 --dist loadfile "$@"
