"""What loops over tiles share: their size, their totals and their code."""

import pytest

import torch
from torch_overlay._cli.probe import observe
from torch_overlay._graphs.rewrites.tile_kernels import (
    add_product,
    CompiledTile,
    even_tiles,
    MOST_ROUNDINGS,
    product_dtype,
)


def test_tiles_are_few_and_cover_each_row_once():
    for rows in (0, 1, 127, 513, 4097, 8192):
        for most in (1, 16, 129, 2048, 10_000):
            tiles = [range(rows)[each] for each in even_tiles(rows, most)]
            assert [row for tile in tiles for row in tile] == list(range(rows))
            assert all(0 < len(tile) <= most for tile in tiles)
            assert (len(tiles) - 1) * most < rows


def test_one_row_more_makes_no_tile_of_one_row():
    assert [tile.stop - tile.start for tile in even_tiles(4097, 2048)] == [1408] * 3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_product_is_added_with_no_temporary_of_its_size(dtype):
    left, right = torch.randn(4096, 16).to(dtype), torch.randn(16, 256).to(dtype)
    total = torch.ones(4096, 256)
    peak, _ = observe(lambda: add_product(total, left, right))
    assert peak <= total.nbytes / 2
    expected = 1 + left.float() @ right.float()
    torch.testing.assert_close(total, expected, rtol=0.01, atol=0.01)


def test_totals_in_half_precision_stay_near_one_rounding():
    def error(tiles):
        total = torch.zeros(64, 64, dtype=product_dtype(left.dtype, tiles, on_gpu=True))
        for rows in even_tiles(len(left), len(left) // tiles):
            add_product(total, left[rows].T, right[rows])
        return (total.bfloat16() - left.double().T @ right.double()).norm()

    left, right = torch.randn(2, 8192, 64).bfloat16()
    assert error(MOST_ROUNDINGS) < 2.5 * error(1)
    assert error(64) < 1.5 * error(1)


def test_one_compile_serves_any_rows_and_no_other_type():
    traced = []

    def function(x, scale):
        traced.append(x.dtype)
        return [x * scale * torch.ones(8, dtype=x.dtype)]

    tile = CompiledTile(function, [True, False])
    for dtype in (torch.bfloat16, torch.float16):
        for rows in (24, 7, 130):
            x, scale = torch.randn(rows, 8).to(dtype), torch.randn(8).to(dtype)
            torch.testing.assert_close(list(tile(x, scale)), [x * scale])
    assert traced == [torch.bfloat16, torch.float16]


def test_a_tile_that_inductor_fails_on_runs_op_by_op(monkeypatch):
    monkeypatch.setattr(torch._inductor, "compile", lambda *_: [][0])
    x = torch.randn(5, 3)
    with pytest.warns(RuntimeWarning, match="op by op.*IndexError"):
        (result,) = CompiledTile(lambda x: [x.sin()], [True])(x)
    assert torch.equal(result, x.sin())
