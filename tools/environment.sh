# Sourced from the repository's root: creates .venv, activates it, and installs this
# project with the extra named by $1, if any. TORCH names another release to install.
[ -d .venv ] || python3 -m venv .venv
source .venv/bin/activate
pip install --quiet "torch==${TORCH:-2.13.0}"
pip install --quiet --editable ".${1:+[$1]}"
