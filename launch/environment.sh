# Other scripts source this with the extras that they need. It enters the repository's root, and activates the .venv
# there, which it makes on first use and updates when setup.cfg changes.
cd "$(dirname "${BASH_SOURCE[0]}")/.."
[ -d .venv ] || "${PYTHON:-python3}" -m venv .venv
source .venv/bin/activate
if ! cmp -s setup.cfg ".venv/installed$1.cfg"; then
    echo "Installing dist_pref and what it needs into .venv" >&2
    # The default is the torch that we test. If your driver needs another, set TORCH to its requirement.
    # It is one command, so that pip chooses the torchvision that fits this torch.
    python -m pip install --quiet "${TORCH:-torch==2.14.1}" --editable ".$1"
    cp setup.cfg ".venv/installed$1.cfg"
fi
