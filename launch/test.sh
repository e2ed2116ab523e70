#!/usr/bin/env bash
# Runs the tests; those that need a GPU run if there is one. Arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/environment.sh" "[dev]"
python -m pytest -q "$@"
