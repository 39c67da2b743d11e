"""A stock transformers model under FSDP2, with its longest samples split over the ranks.

torchrun --standalone --nproc-per-node 2 examples/split_transformers.py
"""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.fsdp import fully_shard
from transformers import Qwen3Config, Qwen3ForCausalLM

import odc

device = "cuda" if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) else "cpu"
dist.init_process_group("nccl" if device == "cuda" else "gloo")
mesh = dist.device_mesh.init_device_mesh(device, (dist.get_world_size(),))

torch.manual_seed(0)  # Every rank builds the same model, and draws the same samples.
shape = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
model = Qwen3ForCausalLM(Qwen3Config(vocab_size=100, num_hidden_layers=2, head_dim=16, **shape))
for unit in (*model.model.layers, model):
    fully_shard(unit, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

with odc.attach(model, reduce="sum") as engine:
    scheduler = odc.Scheduler(engine, microbatch_tokens=1024)
    for number in range(1, 11):
        # Counting, from anywhere. The first sample is longer than a microbatch.
        samples = [{"input_ids": (torch.randint(100, ()) + torch.arange(n)) % 100} for n in (1500, 200, 90)]
        total = torch.zeros((), device=device)
        with scheduler.step(samples) as step:
            for microbatch in step:  # This rank's: whole samples, parts of split ones, or both.
                logits = model(**microbatch.inputs).logits[0]  # One row for each target.
                loss = F.cross_entropy(logits, microbatch.targets, reduction="sum") / step.trained_tokens
                loss.backward()
                total += loss.detach()
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(total)  # Collectives belong outside the step.
        if dist.get_rank() == 0:
            print(
                f"step {number} loss {total:.4f} splits {len(step.plan.splits)} idle {step.timeline.idle:.0%}"
            )
dist.destroy_process_group()
