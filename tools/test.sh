#!/usr/bin/env bash
# Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
source tools/environment.sh test
python -m pytest --numprocesses 2 --dist loadgroup "$@"
