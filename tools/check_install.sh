#!/usr/bin/env bash
# Installs the committed code into a new environment outside the checkout, and generates with it.
# Usage: [PYTHON=python3.10] tools/check_install.sh [wheel] [sdist] [git] [no-compiler]
# Several ways share one environment, in which only paddlegen is installed anew.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
place=$(mktemp -d)
trap 'rm -rf "$place"' EXIT
trap 'echo "FAILED at line $LINENO: $BASH_COMMAND"; cat notes 2>/dev/null' ERR
cd "$place"
unset PYTHONPATH

"${PYTHON:-python3}" -m venv tools
tools/bin/pip install --quiet build
git clone --quiet "$root" source
tools/bin/python -m build --sdist --outdir dist source >/dev/null
sdist=$(echo "$place"/dist/*.tar.gz)
"${PYTHON:-python3}" -m venv new

for way in "${@:-wheel}"; do
    backend=native compiler=()
    case $way in
        wheel) tools/bin/pip wheel --quiet --no-deps --no-cache-dir --wheel-dir dist "$sdist" && url="file://$(echo "$place"/dist/*.whl)" ;;
        sdist) url="file://$sdist" ;;
        git) url="git+file://$root" ;;
        no-compiler) url="file://$sdist" backend=paddle compiler=(CC=no-compiler CXX=no-compiler) ;;
        *) echo "There is no way '$way'." >&2 && exit 2 ;;
    esac
    new/bin/pip uninstall --quiet --yes paddlegen 2>/dev/null
    new/bin/pip cache remove paddlegen >/dev/null 2>&1 || true
    env "${compiler[@]}" new/bin/pip install --quiet --no-compile "paddlegen[cpu] @ $url"
    new/bin/paddlegen info | grep -i "backend.*$backend" >/dev/null
    text=$(new/bin/paddlegen generate HuggingFaceTB/SmolLM2-135M-Instruct "The capital of France is" --max-new-tokens 20 2>notes)
    [[ $text == " Paris."* ]]
    [[ $backend == native ]] || grep "slow" notes
    # A native export needs files of the package that nothing else does.
    if new/bin/paddlegen export HuggingFaceTB/SmolLM2-135M-Instruct out/model --kernels native 2>notes; then
        [[ $(new/bin/paddlegen generate out/model "The capital of France is" --max-new-tokens 20 2>notes) == "$text" ]]
    else
        [[ $backend != native ]]
        grep "needs the C++ kernels" notes
    fi
    echo "PASSED install from $way on $(new/bin/python --version), $backend backend:$text"
done
