# Sourced by the other scripts: goes to the repository's root, makes .venv if need be, and activates it.
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# The stamp is written last, so an interrupted or outdated install is done again.
wanted="$(cat pyproject.toml constraints.txt | cksum) $PWD"
if [ "$(cat .venv/installed 2>/dev/null)" != "$wanted" ]; then
    echo "Installing lowres into .venv" >&2
    python="${PYTHON:-python3}"
    if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
        echo "lowres needs Python 3.11 or later; set PYTHON to one" >&2
        exit 1
    fi
    [ -x .venv/bin/pip ] || "$python" -m venv .venv
    .venv/bin/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
    echo "$wanted" > .venv/installed
fi
export PATH="$PWD/.venv/bin:$PATH"
