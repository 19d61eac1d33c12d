#!/usr/bin/env bash
# Runs the tests on the CPU, and then on the emulated GPU. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
source tools/environment.sh test

pytest=(-m pytest --numprocesses 2 --dist loadgroup "$@")
on_the_cpu=0 on_the_gpu=0
python "${pytest[@]}" --device cpu || on_the_cpu=$?

WHY_NO_EMULATOR=$(tools/emulator/python --why-not)
if [[ $WHY_NO_EMULATOR ]]; then
  # They run on a real GPU if this PyTorch has one, and otherwise skip with the reason.
  WHY_NO_EMULATOR=$WHY_NO_EMULATOR python "${pytest[@]}" -rs --device cuda || on_the_gpu=$?
else
  GPU_COUNT=2 GPU_HOST_TIME=0 tools/emulator/python "${pytest[@]}" --device cuda || on_the_gpu=$?
fi

# With 5, pytest says that the arguments chose no test. That is fine on one device.
case $on_the_cpu$on_the_gpu in
  00 | 05 | 50) ;;
  *) exit 1 ;;
esac
