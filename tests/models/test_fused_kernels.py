"""Triton's kernels against their references: interpreted on a CPU, compiled for an H100, and run on a GPU."""

import importlib.util
from functools import partial

import pytest
import torch

from odc.kernels.fused import mlp, reference
from odc.kernels.rows import RowSums, Run
from odc.models.gpt.rotary import Rotary
from tests.models.without_gpu import run_interpreted, target_an_h100

# Both sides round once, so in 16 bits they differ only where fp32's last digits tip that rounding.
TOLERANCES = {torch.float32: 1e-5, torch.float16: 1e-4, torch.bfloat16: 1e-3}

needs_triton = pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="pip install triton")


def norm(kernels, draw, rows, width):
    hidden, update, weight, grad_total, grad_norm = (
        draw(*shape) for shape in [(rows, width)] * 2 + [(width,)] + [(rows, width)] * 2
    )
    return [
        *kernels.add_norm(hidden, update, weight, 0.1),
        *kernels.add_norm(hidden, None, weight, 0.1),
        *kernels.add_norm_gradients(hidden, weight, 0.1, grad_total, grad_norm),
        *kernels.add_norm_gradients(hidden, weight, 0.1, None, grad_norm),
    ]


def rotate(kernels, draw, rows, width):
    heads = draw(rows, 16, width)[:, 2:14]
    tables = Rotary({}, width).tables(7 * torch.arange(1, rows + 1, device=heads.device), torch.float32)
    return [kernels.rotate(heads, tables, 1.0), kernels.rotate(heads.contiguous(), tables, -1.0)]


def log_probs(kernels, draw, rows, width):
    logits, grad_output = draw(rows, width) * 3 + 200, draw(rows).float()
    targets = torch.linspace(0, width - 1, rows, device=logits.device).long()
    alone, untouched = kernels.log_probs(logits, targets, 1.0, None), logits.clone()
    return [alone, untouched, kernels.log_probs(logits, targets, 0.5, grad_output), logits]


def sum_rows(kernels, draw, rows, width):
    """Values are narrower than keys. Runs overlap, leave gaps, and come from both parts of the table."""
    key, value, more = draw(rows, 2, width), draw(rows, 2, width // 2), draw(2 * rows, 3 * width)
    own = [Run(0, 0, rows), Run(rows // 2, rows // 3, rows - rows // 3), Run(3 * rows, 0, 1)]
    joining, adding = (RowSums(runs, 4 * rows, key.device) for runs in (own, [*own, Run(1, rows, 2 * rows)]))
    return [
        *kernels.sum_rows(key, value, None, joining),
        *kernels.sum_rows(key, value, more, adding),
        *kernels.sum_rows(key, value, more[:0], joining),
    ]


def accumulate(kernels, draw, rows, width):
    """Smaller sums are left to PyTorch."""
    total = torch.full((2**20 + rows * width,), torch.nan, device=draw(1).device)
    for is_first in (True, False):
        kernels.accumulate(total, draw(len(total)), is_first)
    return [total]


AWKWARD = [
    (sum_rows, 1, 6),
    (sum_rows, 77, 90),
    (norm, 1, 43),
    (norm, 19, 1536),
    (norm, 290, 128),
    (rotate, 5, 128),
    (rotate, 1, 6),
    (log_probs, 1, 61),
    (log_probs, 4, 20_001),
]
QWEN = [(norm, 1536), (rotate, 128), (log_probs, 151_936), (sum_rows, 128), (accumulate, 1536)]


def outputs(case, kernels, rows, width, device, dtype):
    generator = torch.Generator().manual_seed(0)
    return case(
        kernels, lambda *shape: torch.randn(shape, generator=generator).to(device, dtype), rows, width
    )


def check(case, rows, width, device, dtype):
    from odc.kernels.fused import launch

    both = (outputs(case, kernels, rows, width, device, dtype) for kernels in (launch, reference))
    for number, (actual, expected) in enumerate(zip(*both, strict=True)):
        name = f"{case.__name__}, {rows} by {width}, {dtype}, result {number}"
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), name
        error = (actual.float() - expected.float()).norm() / expected.float().norm()
        assert error <= TOLERANCES[actual.dtype], f"{name}: {error}"


@needs_triton
def test_under_the_interpreter():
    done = run_interpreted(__name__)
    assert done.returncode == 0, done.stderr


class CompilesOnly:
    """Stands in for the module of kernels."""

    def __init__(self, kernels):
        self._kernels, self.compiled = kernels, set()

    def __getattr__(self, name):
        class Launcher:
            def __getitem__(_, grid):
                return partial(self._compile, getattr(self._kernels, name), grid)

        return Launcher()

    def _compile(self, kernel, grid, *args, **options):
        self.compiled.add(kernel.warmup(*args, grid=grid, **options))


@pytest.mark.skipif(torch.cuda.is_available(), reason="replaces Triton's driver, and a GPU's tests compile")
@needs_triton
def test_they_compile_for_an_h100_once_for_all_lengths(monkeypatch, tmp_path):
    from odc.kernels.fused import launch

    target_an_h100(monkeypatch, tmp_path)
    monkeypatch.setattr(launch, "kernels", kernels := CompilesOnly(launch.kernels))
    for rows in (1, 3, 16):
        for case, width in QWEN:
            outputs(case, launch, rows, width, "cpu", torch.bfloat16)
    assert len(kernels.compiled) == 4 + 1 + 2 + 2 + 2
    for kernel in kernels.compiled:
        assert kernel.asm["cubin"]
        assert "atom." not in kernel.asm["ptx"]
        assert "ld.global.v4" in kernel.asm["ptx"], f"{kernel.name} does not load 16 bytes at a time"


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("case", "rows", "width"), AWKWARD + [(case, 301, width) for case, width in QWEN])
def test_on_a_gpu(case, rows, width, dtype):
    check(case, rows, width, "cuda", dtype)


@pytest.mark.gpu
def test_offsets_beyond_32_bits():
    from odc.kernels.fused import launch

    logits = torch.randn(14_200, 151_936, dtype=torch.bfloat16, device="cuda")
    targets, last = torch.zeros(len(logits), dtype=torch.int64, device="cuda"), slice(-3, None)
    expected = reference.log_probs(logits[last], targets[last], 1.0, None)
    torch.testing.assert_close(launch.log_probs(logits, targets, 1.0, None)[last], expected)
    gated = mlp.Reference.gate(*logits[last].chunk(2, 1), None, False)
    torch.testing.assert_close(mlp.gate(logits)[last], gated)


if __name__ == "__main__":
    for shape in AWKWARD:
        for dtype in (torch.float32, torch.float16):  # The interpreter does not round bf16 as a GPU does.
            check(*shape, "cpu", dtype)
