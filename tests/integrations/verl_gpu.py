"""Runs in verl's environment: cases of verl_ranks.py on two ranks over NCCL, which may share a GPU.

`python -m tests.integrations.verl_gpu CASE...` runs in the folder that has the inputs and gets the findings.
"""

import sys

import torch
import torch.distributed as dist

from tests.gpu.conftest import GpuRanks

ROUNDS = 5


def join():
    """The default group becomes that of verl's workers. Importing verl starts CUDA, so only ranks do it."""
    from tests.integrations import verl_ranks

    rank, size = dist.get_rank(), dist.get_world_size()
    dist.destroy_process_group()
    verl_ranks.join("cpu:gloo,cuda:nccl", rank, size, torch.cuda.current_device())


def on_this_gpu(nbytes):
    """The sum over the ranks that use this rank's GPU. Collective."""
    by_gpu = torch.zeros(torch.cuda.device_count(), dtype=torch.int64)
    by_gpu[torch.cuda.current_device()] = nbytes
    dist.all_reduce(by_gpu)
    return int(by_gpu[torch.cuda.current_device()])


def free_bytes():
    """What the driver has free while all ranks stand still. PyTorch's own memory is counted as free."""
    torch.cuda.synchronize()
    free = on_this_gpu(torch.cuda.memory_reserved()) + torch.cuda.mem_get_info()[0]
    dist.all_reduce(torch.zeros(1))
    return free


def offloads():
    """Updates a model whose windows are large enough to see, and offloads it after each update."""
    from tests.integrations import verl_ranks

    actor = verl_ranks.make_trainer("odc", [*verl_ranks.OFFLOAD, "model.path=wide"]).training_client
    actor.set_loss_fn(verl_ranks.actor_loss("vanilla"))
    found = []
    for _ in range(ROUNDS):
        with actor.engine.train_mode():
            actor.train_mini_batch(verl_ranks.rollouts(num_mini_batch=1, disable_auto_offload=True))
            connection = actor.engine._dealer.engine.connection
            found.append(
                {"transport": connection.description, "windows": on_this_gpu(connection.window_bytes)}
            )
            del connection
            before = free_bytes()
        found[-1] |= {"freed": free_bytes() - before, "before": before}
    torch.save(found, f"offloads-{dist.get_rank()}.pt")


def run(case):
    from tests.integrations import verl_ranks

    if case == "offloads":
        return offloads()
    overrides = {"fp32": verl_ranks.OFFLOAD, "bf16": verl_ranks.BF16, "lora": verl_ranks.LORA}[case]
    return verl_ranks.compare(case, overrides, ["vanilla"], case != "lora")


def main():
    with GpuRanks(2) as pool:
        pool.run(join)
        for case in sys.argv[1:]:
            pool.run(run, case)


if __name__ == "__main__":
    main()
