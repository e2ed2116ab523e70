# Sourced with the extras that a script needs: enters the repository's root and its .venv, which it makes on first use.
cd "$(dirname "${BASH_SOURCE[0]}")/.."
[ -d .venv ] || "${PYTHON:-python3}" -m venv .venv
source .venv/bin/activate
if ! cmp -s setup.cfg ".venv/installed$1.cfg"; then
    echo "Installing dist_pref and what it needs into .venv" >&2
    # A known torch release. Set TORCH to another requirement if your driver needs one.
    python -m pip install --quiet "${TORCH:-torch==2.13.0}"
    python -m pip install --quiet --editable ".$1"
    cp setup.cfg ".venv/installed$1.cfg"
fi
