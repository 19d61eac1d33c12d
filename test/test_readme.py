import re

import pytest
from support import python, ROOT


PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), ROOT / "patches/README.md"]


@pytest.mark.slow
def test_the_trainer_example_runs(tmp_path):
    pytest.importorskip("accelerate")
    page = (ROOT / "docs/trainers.md").read_text()
    blocks = re.findall(r"```python\n(.*?)```", page, re.S)
    (example,) = (block for block in blocks if "Trainer" in block)
    result = python("-c", example, cwd=tmp_path)
    assert "train_loss" in result.stdout, result.stderr
    assert "recomputes up to" in result.stdout
    assert float(re.search(r"(\S+) MiB of 12.00 MiB", result.stdout)[1]) <= 12


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text("utf-8")):
        name, _, anchor = target.partition("#")
        assert (path := page.parent / name if name else page).exists(), target
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", path.read_text("utf-8"))
            plain = (re.sub(r"\(.*\)|[^\w -]", "", each).lower() for each in titles)
            assert anchor in [each.replace(" ", "-") for each in plain], target
