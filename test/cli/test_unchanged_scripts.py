"""``python -m torch_overlay run`` and ``TORCH_OVERLAY=1``."""

import os
import py_compile

import pytest
from support import chain, chain_inputs, compiled_step, python, ROOT

import torch_overlay


TRAIN = """
import multiprocessing, sys

def train():
    import torch._functorch.config
    torch._functorch.config.activation_memory_budget = 0.3
    def loss(x):
        for _ in range(6):
            x = (x @ weight).cos()
        return x.sum()
    weight = torch.randn(16, 16, requires_grad=True)
    torch.compile(loss, backend="aot_eager")(torch.randn(256, 16)).backward()
    import torch_overlay
    print("solver calls", torch_overlay.status().solver_calls, flush=True)

if __name__ == "__main__":
    train()
    if "spawn" in sys.argv:
        child = multiprocessing.get_context("spawn").Process(target=train)
        child.start()
        child.join()
"""

DESCRIBE = """
import sys
print(sys.argv, sys.path[0], __name__, __file__, __spec__ and __spec__.name)
print(vars(sys.modules["__main__"]) is globals(), "torch" in sys.modules)
def fail():
    raise KeyError("mine")
sys.exit(3) if "exit" in sys.argv else fail()
"""


@pytest.fixture
def installed(tmp_path):
    """Variables under which the package's entry point is found, as if installed."""
    section = (ROOT / "pyproject.toml").read_text().split('"torch.backends"]\n')[1]
    metadata = tmp_path / "site/torch_overlay-0.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text("Name: torch-overlay\nVersion: 0\n")
    entry = section.splitlines()[0].replace('"', "")
    (metadata / "entry_points.txt").write_text(f"[torch.backends]\n{entry}\n")
    return {"PYTHONPATH": os.pathsep.join(map(str, (ROOT, metadata.parent)))}


@pytest.mark.parametrize(
    "command",
    [
        ["app/__main__.py", "-m", "--help", "--", "--no-replace-dp"],
        ["app/__main__.py", "exit"],
        ["app", "exit"],
        ["-m", "app", "--flag", "--", "a b"],
        ["-m", "app.__main__", "exit"],
        ["-m", "absent"],
        ["absent.py"],
        ["broken.py"],
        ["compiled.pyc", "exit"],
        ["compiled.pyc"],
        ["-", "exit"],
        ["-"],
    ],
)
def test_run_behaves_as_python_does(tmp_path, command):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/__main__.py").write_text(DESCRIBE)
    (tmp_path / "broken.py").write_text("def (")
    py_compile.compile(tmp_path / "app/__main__.py", tmp_path / "compiled.pyc")
    results = [
        python(*prefix, *command, cwd=tmp_path, stdin=DESCRIBE)
        for prefix in ([], ["-m", "torch_overlay", "run"])
    ]
    if "absent.py" in command:
        assert all("can't open file" in each.stderr for each in results)
    else:
        assert results[0].stderr == results[1].stderr
    assert len({(each.returncode, each.stdout) for each in results}) == 1


@pytest.mark.parametrize(
    "flags, output",
    [(["--no-replace-dp"], "solver calls 0\n" * 2), ([], "solver calls 1\n" * 2)],
)
@pytest.mark.slow
def test_run_reaches_the_script_and_its_children(tmp_path, installed, flags, output):
    (tmp_path / "train.py").write_text(TRAIN)
    command = ["-m", "torch_overlay", "run", *flags, "train.py", "spawn"]
    result = python(*command, cwd=tmp_path, **installed)
    assert result.stdout == output, result.stderr


@pytest.mark.parametrize("value, calls", [("1", 1), ("", 0)])
def test_the_variable_alone(installed, value, calls):
    result = python("-c", TRAIN, TORCH_OVERLAY=value, **installed)
    assert result.stdout == f"solver calls {calls}\n", result.stderr


@pytest.mark.parametrize(
    "first, limit",
    [
        ("_functorch.partitioners", ""),
        ("_functorch.aot_autograd", "1G"),
        ("_functorch._activation_checkpointing.knapsack", ""),
        ("_inductor.compile_fx", "1G"),
    ],
)
@pytest.mark.slow
def test_the_variable_waits_for_any_import_of_the_partitioner(installed, first, limit):
    code = f"""
import sys, torch
print("torch._functorch.partitioners" in sys.modules)
import torch.{first}
knapsack = sys.modules["torch._functorch._activation_checkpointing.knapsack"]
print(knapsack.dp_knapsack_sliding_hirschberg.__module__)
"""
    variables = {"TORCH_OVERLAY": "1", "TORCH_OVERLAY_PEAK_LIMIT": limit}
    result = python("-c", code, **variables, **installed)
    assert result.stdout == "False\ntorch_overlay.solver\n", result.stderr


def test_a_bad_variable_warns_and_torch_still_imports(installed):
    code = "import torch; print('imported')"
    flags = ["-W", "error::RuntimeWarning"]
    result = python(*flags, "-c", code, TORCH_OVERLAY="perhaps", **installed)
    assert result.stdout == "imported\n"
    assert "TORCH_OVERLAY must be 1 or 0" in result.stderr


def test_an_unsupported_pytorch_warns_and_still_imports(installed):
    code = """
import torch
from torch_overlay._patching import seam
seam.Seam.difference = lambda self: "is missing"
import torch._functorch.aot_autograd, torch_overlay
print(torch_overlay.status())
"""
    result = python("-c", code, TORCH_OVERLAY="1", **installed)
    assert result.stdout == "torch_overlay is not applied\n"
    assert "dp_knapsack is missing" in result.stderr


def test_applying_late_warns():
    compiled_step(chain, chain_inputs(2), 1)
    with pytest.warns(RuntimeWarning, match="keep their plans"):
        torch_overlay.apply()


@pytest.mark.parametrize(
    "flags, backend",
    [
        (["--compile"], "inductor"),
        (["--compile", "--memory-limit", "1G"], "inductor"),
        (["--compile", "aot_eager"], "aot_eager"),
        (["--compile=aot_eager"], "aot_eager"),
        ([], None),
    ],
)
def test_compile_takes_neither_the_script_nor_its_flags(tmp_path, flags, backend):
    report = "print(os.environ.get('TORCH_OVERLAY_COMPILE'), *sys.argv)"
    (tmp_path / "train.py").write_text(f"import os, sys; {report}")
    command = "-m", "torch_overlay", "run", *flags, "train.py", "--compile", "-x"
    assert python(*command, cwd=tmp_path).stdout == f"{backend} train.py --compile -x\n"


NO_COMPILER = """
import sys, torch
block = lambda: torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh())
model = torch.nn.Sequential(block(), block())
for _ in range(2):
    model(torch.randn(2, 4)).sum().backward()
import torch_overlay
print(torch_overlay.status())
"""


@pytest.mark.slow
def test_compile_reaches_a_script_that_imports_no_compiler(installed):
    by_variable = python(
        "-c", NO_COMPILER, TORCH_OVERLAY_COMPILE="aot_eager", **installed
    )
    assert "more): compiled" in by_variable.stdout, by_variable.stderr
    command = "-m", "torch_overlay", "run", "--compile=aot_eager", "-"
    by_run = python(*command, stdin=NO_COMPILER, TORCH_DEVICE_BACKEND_AUTOLOAD="0")
    assert "more): compiled" in by_run.stdout, by_run.stderr


def test_a_limit_reaches_a_script_that_imports_no_compiler():
    command = "-m", "torch_overlay", "run", "--memory-limit=1000", "-"
    result = python(*command, stdin=NO_COMPILER)
    assert "more): recomputes up to" in result.stdout, result.stderr
