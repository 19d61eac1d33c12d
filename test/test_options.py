import math

import pytest
from support import python

import torch
import torch_overlay
from torch_overlay._measure import capacity
from torch_overlay._options import checked_options, parse_count


@pytest.mark.parametrize(
    "size, expected",
    [
        ("12GiB", 12 * 2**30),
        ("12 gb", 12 * 10**9),
        ("12GB", 12 * 10**9),
        ("1.5G", 3 * 2**29),
        (" .5 mib\n", 2**19),
        ("12\N{NO-BREAK SPACE}Gi", 12 * 2**30),
        ("4096", 4096),
        ("100 B", 100),
        (4096, 4096),
        (12e9, 12 * 10**9),
        ("12e9", 12 * 10**9),
        ("1.2E+10 B", 12 * 10**9),
        ("12_000_000_000", 12 * 10**9),
        (str(0.9 * 2**30), 966367641),
        (0.9 * 2**30, 966367641),
    ],
)
def test_sizes(size, expected):
    assert checked_options(peak_limit=size).peak_limit == expected


@pytest.mark.parametrize(
    "size",
    ["", "lots", "12Gb", "1,5G", "1.5", "50%", "-1G", "0", "12 GiB 3", "12 XB"]
    + [0, -5, 0.5, math.nan, math.inf, True, [1], 10**400, "1e400", "5e-1", "1e"],
)
def test_unreadable_or_ambiguous_sizes_change_nothing(size):
    with pytest.raises(ValueError, match="peak_limit"):
        torch_overlay.apply(peak_limit=size)
    assert not torch_overlay.status().active


@pytest.mark.parametrize(
    "limit, expected",
    [
        ("20GiB", 20 * 2**30),
        (2e10, 2 * 10**10),
        ("90%", "90%"),
        (" 90.0 %\n", "90%"),
        ("100%", "100%"),
        (".5%", "0.5%"),
        ("Auto ", "auto"),
    ],
)
def test_memory_limits_survive_the_environment(limit, expected, monkeypatch):
    options = checked_options(memory_limit=limit)
    assert options.memory_limit == expected
    for name, value in options.as_environment().items():
        monkeypatch.setenv(name, value)
    assert checked_options() == options


@pytest.mark.parametrize(
    "limit",
    ["", "lots", "0%", "101%", "-5%", "%", "90%%", "9,5%", "20Gb", 0.9, 0, True],
)
def test_an_unreadable_memory_limit_changes_nothing(limit):
    with pytest.raises(ValueError, match="memory_limit"):
        torch_overlay.apply(memory_limit=limit)
    assert not torch_overlay.status().active


@pytest.mark.parametrize(
    "limit, words",
    [(1.0, 'one byte.*"100%"'), ("1", 'one byte.*"100%"'), (80, '"80%".*"80GiB"')],
)
def test_a_limit_of_a_few_bytes_is_questioned(limit, words):
    with pytest.warns(RuntimeWarning, match=words):
        torch_overlay.apply(memory_limit=limit)
    assert torch_overlay.status().options["memory_limit"] == int(limit)


LONG = {
    "digits": "9" * 5000,
    "with a unit": "9" * 5000 + "GiB",
    "share": "9" * 5000 + "%",
    "tiny share": "0." + "0" * 5000 + "1%",
    "tiny size": "0." + "0" * 5000 + "1",
    "int": 10**5000,
    "negative": -(10**5000),
}


@pytest.mark.parametrize("option", ["memory_limit", "peak_limit", "planner", "compile"])
@pytest.mark.parametrize("kind", LONG)
def test_a_very_long_number_gets_a_short_error(option, kind):
    with pytest.raises(ValueError, match=f"^{option} ") as caught:
        torch_overlay.apply(**{option: LONG[kind]})
    assert len(str(caught.value)) < 200


def test_a_share_that_rounds_to_nothing(monkeypatch):
    with pytest.raises(ValueError, match="memory_limit .* rounds to no bytes"):
        torch_overlay.apply(memory_limit="0.00000000001%")
    monkeypatch.setattr(capacity, "_cpu_bytes", lambda: (2**20, 2**20))
    with pytest.raises(ValueError, match="memory_limit .* rounds to no bytes"):
        capacity.limit_in_bytes("0.00001%", torch.device("cpu"))


def test_an_unknown_planner():
    with pytest.raises(ValueError, match="planner must be one of.*'peek'"):
        torch_overlay.apply(planner="peek")


def test_the_environment_fills_in_what_is_not_given(monkeypatch):
    monkeypatch.setenv("TORCH_OVERLAY_PEAK_LIMIT", "1K")
    monkeypatch.setenv("TORCH_OVERLAY_PLANNER", "peak")
    assert checked_options() == checked_options(True, 1024, "peak")
    assert checked_options(peak_limit=5).peak_limit == 5
    monkeypatch.setenv("TORCH_OVERLAY_PEAK_LIMIT", "lots")
    with pytest.raises(ValueError, match="TORCH_OVERLAY_PEAK_LIMIT"):
        checked_options()


def test_flags_of_run(tmp_path):
    script = tmp_path / "show.py"
    script.write_text("import torch_overlay; print(torch_overlay.status().options)")
    run = ["-m", "torch_overlay", "run", "--planner", "peak", "--peak-limit"]
    assert "'peak_limit': 2048, 'planner': 'peak'" in python(*run, "2K", script).stdout
    refused = python(*run, "lots", script)
    assert (refused.returncode, refused.stdout) == (2, "")
    assert "'lots'" in refused.stderr


@pytest.mark.parametrize(
    "value, backend",
    [(True, "inductor"), ("1", "inductor"), (" True ", "inductor"), (1, "inductor")]
    + [("AOT_eager", "aot_eager"), ("aot_eager_decomp_partition",) * 2]
    + [(False, None), ("0", None), ("off", None)],
)
def test_compile_takes_a_flag_or_a_backend(value, backend, monkeypatch):
    options = checked_options(compile=value)
    assert (options.compile, options.memory_limit) == (backend, backend and "auto")
    monkeypatch.setenv("TORCH_OVERLAY_COMPILE", str(value))
    assert checked_options() == options
    assert checked_options(compile=False).compile is None
    assert checked_options(memory_limit="1G").memory_limit == 2**30


@pytest.mark.parametrize("value", ["indutcor", "", "max-autotune", 2, 0.5, [True], len])
def test_a_bad_value_of_compile_changes_nothing(value):
    with pytest.raises((TypeError, ValueError), match="compile must be True, False"):
        torch_overlay.apply(compile=value)
    assert not torch_overlay.status().active


@pytest.mark.parametrize("given", [4096, 4096.0, "4096", " 4,096 ", "4_096", "4K"])
def test_a_count_is_read_as_people_type_it(given):
    assert parse_count(given, "length") == 4096


@pytest.mark.parametrize("given", [0, -1, 1.5, True, None, "", "4,09", "4.096", "many"])
def test_what_is_no_count_is_refused(given):
    with pytest.raises(ValueError, match="length must be a whole number"):
        parse_count(given, "length")
