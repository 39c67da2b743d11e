import gc
import multiprocessing.forkserver
import os
import re
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest
import torch

from odc.testing import RankPool

torch.set_num_threads(1)  # So that rounding does not depend on how many cores there are.

PRELOADED = [
    "matplotlib.figure",
    "odc.training.run",
    "pytest",
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "torch.utils.tensorboard",
]
# These import whichever of torchao and the like are installed. Some start CUDA, which no fork can then use.
PRELOADED_WITHOUT_GPU = [
    "transformers.models.auto.modeling_auto",
    "transformers.modeling_utils",
    *(f"transformers.models.{name}.modeling_{name}" for name in ("gemma3", "llama", "qwen2", "qwen3_moe")),
]
# Each run leaves a gloo group behind, which torch's caches still name. Its three threads stay, and one of
# them polls, so ranks that have served hundreds of runs would use up the machine while idle.
MOST_THREADS = 40


def pytest_configure(config):
    """fla would tune its kernels for minutes. It reads this as it is imported, here and on the ranks."""
    on_hopper = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
    if on_hopper and find_spec("fla") and "FLA_CACHE_MODE" not in os.environ:
        from tools.bench.fixed_tuning import fixed_fla

        config.add_cleanup((stack := ExitStack()).close)
        stack.enter_context(fixed_fla(True))


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects by marker.
def pytest_collection_modifyitems(items):
    gc.freeze()  # Or each full collection would walk all that has been imported.
    lines = Path(__file__).with_name("extended.txt").read_text().splitlines()
    extended = re.compile("|".join(line for line in lines if line and not line.startswith("#")))
    for item in items:
        if extended.search(item.nodeid):
            item.add_marker(pytest.mark.extended)
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="session")
def pools():
    yield (pools := {})
    for each in pools.values():
        each.close()


@pytest.fixture(scope="session")
def ranks(pools):
    """`ranks(3).run(function, *args)` calls a module-level function on three reused ranks."""
    # Ranks fork from this server, so what it has imported costs them nothing.
    multiprocessing.set_forkserver_preload(
        PRELOADED + PRELOADED_WITHOUT_GPU * (not torch.cuda.is_available())
    )
    multiprocessing.forkserver.ensure_running()

    def pool(size, device="cpu"):
        if (size, device) not in pools:
            pools[size, device] = RankPool(size, cuda=device == "cuda")
        return pools[size, device]

    return pool


@pytest.fixture(autouse=True)
def renew_crowded_ranks(pools):
    yield
    for (_, device), pool in pools.items():
        threads = (psutil.Process(rank.pid).num_threads() for rank in pool._processes[:1])
        if device == "cpu" and max(threads, default=0) > MOST_THREADS:
            pool.close()


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tests leave the user's cache folder alone."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield
