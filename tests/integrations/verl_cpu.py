"""A CPU platform for verl, which has none. It must be set before verl's engines are imported."""

import torch
from verl.plugin.platform import set_platform
from verl.plugin.platform.platform_cuda import PlatformCUDA


class Device:
    __isabstractmethod__ = False

    def __getattr__(self, name):
        return getattr(torch.cpu, name, None) or (lambda *args, **kwargs: 0)

    def mem_get_info(self, *args):
        return 1, 1

    def get_device_name(self, *args):
        return "CPU"

    def get_rng_state(self):
        return torch.get_rng_state()


class Cpu(PlatformCUDA):
    device_name, vendor_name, device_module = "cpu", "none", Device()

    def is_available(self):
        return True

    def current_device(self):
        return "cpu"

    def communication_backend_name(self):
        return "gloo"

    def set_allocator_settings(self, settings):
        pass

    def empty_cache(self):
        pass


set_platform(Cpu())


def adapt_engines():
    from verl.utils.distributed import initialize_global_process_group_ray
    from verl.workers.engine import EngineRegistry
    from verl.workers.engine.fsdp import transformer_impl

    EngineRegistry.register("language_model", "fsdp2", "cpu")(transformer_impl.FSDPEngineWithLMHead)
    EngineRegistry.register("value_model", "fsdp2", "cpu")(transformer_impl.FSDPEngineWithValueHead)
    transformer_impl.CPUOffloadPolicy = lambda **_: None  # It pins host memory, which takes a GPU.
    initialize_global_process_group_ray.__defaults__ = None, "gloo"  # It would name the CPU twice.


adapt_engines()
