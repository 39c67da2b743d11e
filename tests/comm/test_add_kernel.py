"""The GPU's add kernel, as far as it can be checked without a GPU."""

import contextlib
import importlib.util
import re
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from odc.errors import UsageError

pytestmark = [
    pytest.mark.skipif(torch.cuda.is_available(), reason="replaces Triton's driver"),
    pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="pip install triton"),
]


@pytest.fixture
def kernel(monkeypatch, tmp_path):
    """A private copy of the module, without CUDA's bindings."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setitem(sys.modules, "odc.comm.cuda.driver", mock.Mock())
    spec = importlib.util.find_spec("odc.comm.cuda.kernel")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@pytest.mark.parametrize("major", [8, 9])
def test_a_warps_atomics_are_on_consecutive_addresses(kernel, monkeypatch, major):
    """They are if a thread's run of numbers is as long as one atomic instruction takes."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    gpu = mock.Mock(get_current_target=lambda: GPUTarget("cuda", 10 * major, 32))
    monkeypatch.setattr(driver, "_active", gpu)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (major, 0))
    source, launch = kernel._add, mock.Mock()
    kernel._add, kernel._launch = {(1,): lambda *args, **options: (args, options)}, launch
    kernel.Adder(torch.device("cpu"))(4096, torch.ones(8), 1.0)
    args, options = launch.call_args.args[0]
    code = source.warmup(*args, grid=(1,), **options).asm
    (run,) = re.findall(r"sizePerThread = \[(\d+)\]", code["ttgir"])
    assert (run, ".add.v4.f32" in code["ptx"]) == (("4", True) if major >= 9 else ("1", False))


def test_without_a_c_compiler_the_refusal_says_what_to_install(kernel, monkeypatch):
    from triton.runtime.build import compile_module_from_src

    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CC", raising=False)
    kernel.Adder = lambda device: compile_module_from_src("", "launcher")
    group = SimpleNamespace(together=contextlib.nullcontext, device=None, members=(5,), rank=0)
    with pytest.raises(UsageError, match=r"Rank 5 cannot build.*Failed to find C compiler.*python3-dev"):
        kernel.build_adder(group)
