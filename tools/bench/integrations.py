"""The ranks' side of `tools.bench_integrations`: TRL's trainers on FSDP2, and then ODC's."""

import gc
import os
import random
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

from odc.balance.simulate.synthetic import DISTRIBUTIONS

CASES = {
    "sft": "SFT, longalign-like, 1 sample a rank",
    "grpo": "GRPO's training phase, a group of 8 a rank",
    "even": "SFT, even lengths, 1 sample a rank",
}
_GROUP, _PROMPT_PER_ANSWER = 8, 4
_EVEN_TOKENS, _ANSWER_TOKENS = 16_384, 1024


@dataclass(frozen=True)
class Settings:
    cases: tuple[str, ...]
    scale: float
    width: int
    layers: int
    vocabulary: int
    steps: int
    seed: int
    twice: bool = False
    """Whether the steps run once untimed and then again. Otherwise one other step comes first.

    On a GPU, every new length has kernels loaded, and has PyTorch build a plan for cuDNN's attention.
    """

    @property
    def untimed(self) -> int:
        return self.steps if self.twice else 1


def run(world: Any, settings: Settings, folder: Path) -> Iterator[dict[str, Any]]:
    """Yields each case's measurements."""
    rank, size = str(world.group.rank), str(world.group.size)
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    os.environ.update(MASTER_ADDR="127.0.0.1", CI="1")  # With CI set, TRL sends no telemetry.
    os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
    import datasets
    import torch
    import trl

    import odc.integrations.trl
    from odc.integrations.sharded_trainer import ShardedTrainer

    if world.device.type == "cuda":
        os.environ["LOCAL_RANK"] = str(world.device.index)
        make_nccl_the_default(folder)
    datasets.disable_progress_bars()
    for case in settings.cases:
        name = "GRPOTrainer" if case == "grpo" else "SFTTrainer"
        # This base only switches FSDP2 on, which accelerate does not do for CPU ranks.
        sides = {"stock": type(name, (getattr(trl, name), ShardedTrainer), {})}
        sides["odc"] = getattr(odc.integrations.trl, name)
        runs = {}
        for side, each in sides.items():
            runs[side] = _time(_build(each, case, world, settings, folder), settings.steps)
            gc.collect()  # A trainer refers to itself, and holds its model and optimizer state.
            torch.cuda.empty_cache()
        yield {"name": CASES[case], "dtype": "bfloat16" if world.device.type == "cuda" else "float32", **runs}


def make_nccl_the_default(folder: Path) -> None:
    """As under a launcher. accelerate shards over the default group."""
    import torch.distributed as dist

    if dist.get_backend() != "nccl":
        rank, size = dist.get_rank(), dist.get_world_size()
        dist.destroy_process_group()
        dist.init_process_group("nccl", f"file://{folder}/nccl", world_size=size, rank=rank)


def _build(trainer: type, case: str, world: Any, settings: Settings, folder: Path) -> Any:
    import datasets
    import transformers
    import trl
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({str(each): each for each in range(settings.vocabulary)}, "0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="1")
    transformers.set_seed(settings.seed)
    heads = max(2, settings.width // 128)
    config = transformers.Qwen2Config(
        vocab_size=settings.vocabulary,
        pad_token_id=0,
        eos_token_id=1,
        hidden_size=settings.width,
        intermediate_size=4 * settings.width,
        num_hidden_layers=settings.layers,
        num_attention_heads=heads,
        num_key_value_heads=heads // 2 if heads % 2 == 0 else heads,
    )
    common = {
        "output_dir": str(folder / "output"),
        "use_cpu": world.device.type == "cpu",
        "bf16": world.device.type == "cuda",
        "max_steps": settings.untimed + settings.steps,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "seed": settings.seed,
    }
    rng = random.Random(settings.seed)
    count = (settings.steps if settings.twice else settings.steps + 1) * world.group.size

    def tokens(length: float) -> list[int]:
        return rng.choices(range(2, settings.vocabulary), k=max(2, round(length * settings.scale)))

    @cache
    def answer(*prompts: str) -> dict[str, Any]:
        """Stands in for generation, which ODC leaves as it is."""
        answers = [tokens(_ANSWER_TOKENS * rng.uniform(0.85, 1.15)) for _ in prompts]
        ids = [list(map(int, prompt.split())) for prompt in prompts]
        return {"prompt_ids": ids, "completion_ids": answers, "logprobs": None}

    rows: list[dict[str, Any]]
    if case == "grpo":
        prompts = (tokens(_PROMPT_PER_ANSWER * _ANSWER_TOKENS) for _ in range(count))
        rows = [{"prompt": " ".join(map(str, each))} for each in prompts]
        groups = {"per_device_train_batch_size": _GROUP, "num_generations": _GROUP}
        options = {
            "args": trl.GRPOConfig(**common, **groups, shuffle_dataset=not settings.twice),
            "rollout_func": lambda prompts, _: dict(answer(*prompts)),
            "reward_funcs": lambda completion_ids, **_: [float(ids[0] % 5) for ids in completion_ids],
        }
    else:
        uneven = DISTRIBUTIONS["longalign-like"].sample(count, settings.seed)
        rows = [{"input_ids": tokens(each if case == "sft" else _EVEN_TOKENS)} for each in uneven]
        # One sample is a whole batch, with no padding, and so there is nothing left to pack.
        sizes = {"per_device_train_batch_size": 1, "max_length": None, "pad_to_multiple_of": None}
        order = "sequential" if settings.twice else "random"
        options = {"args": trl.SFTConfig(**common, **sizes, train_sampling_strategy=order)}
    with world.device:  # A large model's weights take a minute to draw on the CPU.
        model = transformers.Qwen2ForCausalLM(config)
    data = datasets.Dataset.from_list(rows * 2 if settings.twice else rows)
    return trainer(model, train_dataset=data, processing_class=tokenizer, **options)


def _time(trainer: Any, timed: int) -> dict[str, Any]:
    """The mean time of the last `timed` steps. Logging a step waits for all ranks and their GPUs."""
    import transformers

    times = []

    class Clock(transformers.TrainerCallback):
        def on_log(self, *_: Any, **__: Any) -> None:
            times.append(time.perf_counter())

    trainer.remove_callback(transformers.PrinterCallback)
    trainer.add_callback(Clock)
    gc.freeze()  # Or a full collection would land in a step of one side.
    trainer.train()
    gc.unfreeze()
    steps = trainer.state.log_history[:-1]
    each = [after - before for before, after in pairwise(times[: len(steps)])]
    return {"seconds": fmean(each[-timed:]), "step_seconds": each, "steps": steps}
