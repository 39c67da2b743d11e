"""Runs in verl's environment: verl's own SFT trainer and workers, on its engines and on ODC's.

`python -m tests.integrations.verl_ranks FOLDER` forks the ranks. FOLDER has the inputs and the findings.
"""

import dataclasses
import functools
import logging
import os
import sys
from collections import Counter
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import verl
from hydra import compose, initialize_config_dir
from torch.distributed.tensor import DTensor
from verl.trainer.sft_trainer import SFTTrainer
from verl.utils import tensordict_utils as tu
from verl.utils.device import get_device_id, get_device_name
from verl.workers.config import ActorConfig, CriticConfig, PolicyLossConfig
from verl.workers.engine_workers import TrainingWorker
from verl.workers.utils.losses import ppo_loss, value_loss

from odc import UsageError
from odc.integrations.dealer import Dealer
from tests.integrations.helpers import EAGER

SETTINGS = [
    "model.path=model",
    "+model.override_config.attn_implementation=sdpa",
    "engine.strategy=fsdp2",
    "engine.use_torch_compile=False",
    "+engine.mixed_precision={param_dtype:fp32,reduce_dtype:fp32}",
    "optim.lr=0.1",
    "++optim.override_optimizer_config={eps:1.0}",  # So that weights differ as gradients do.
    "data.train_files=sft.parquet",
    "data.train_batch_size=6",
    "data.max_token_len_per_gpu=72",
    "data.num_workers=0",
    "data.ignore_input_ids_mismatch=True",
    "trainer.logger=[console]",
    f"trainer.device={get_device_name()}",
    "trainer.total_epochs=1",
    "trainer.resume_mode=disable",
]
OFFLOAD = ["engine.param_offload=True", "engine.optimizer_offload=True"]
LORA = ["model.lora_rank=4", *OFFLOAD]
BF16 = ["engine.mixed_precision.param_dtype=bf16", *OFFLOAD]
MODES = ["vanilla", "dppo_tv", "dppo_kl", "gspo", "sapo", "gpg", "geo_mean", "dro", "cispo", "kl_cov"]
AGGREGATIONS = ["token-mean", "seq-mean-token-sum-norm", "seq-mean-token-mean"]
SPLITS = Counter()


def weights_of(model):
    """Offloaded shards are gathered on the device, as verl does for a rollout server."""
    shards = (each.to(get_device_id()) for each in model.state_dict().values())
    return torch.cat([each.flatten() for each in map(DTensor.full_tensor, shards)]).cpu()


def rollouts(**settings):
    """Four answers on each rank, to two prompts that all ranks have."""
    generator = torch.Generator().manual_seed(dist.get_rank())
    prompts = [torch.arange(2, 2 + length) for length in (20, 7, 20, 7)]
    lengths = [[44, 3, 1, 5], [9, 2, 12, 6], [2, 2, 3, 4]][dist.get_rank()]
    answers = [torch.randint(2, 32, (length,), generator=generator) for length in lengths]
    columns = {"prompts": prompts, "responses": answers}
    columns["input_ids"] = [torch.cat(each) for each in zip(prompts, answers, strict=True)]
    columns["position_ids"] = [torch.arange(len(each)) for each in columns["input_ids"]]
    columns["response_mask"] = columns["loss_mask"] = [(each % 5 > 0).long() for each in answers]
    for name, mean in {
        "old_log_probs": -4,
        "ref_log_prob": -4,
        "advantages": 0,
        "values": 0,
        "returns": 0,
    }.items():
        columns[name] = [mean + 0.3 * torch.randn(length, generator=generator) for length in lengths]
    nested = {
        name: torch.nested.as_nested_tensor(each, layout=torch.jagged) for name, each in columns.items()
    }
    sizes = {"global_batch_size": 4 * dist.get_world_size(), "max_token_len_per_gpu": 72}
    return tu.get_tensordict(nested, {"temperature": 0.8, "use_dynamic_bsz": True} | sizes | settings)


def infer(worker, *names, **settings):
    """The results for the answers' tokens, which are what verl reads."""
    data = rollouts(compute_loss=False, **settings)
    output, answers = worker.infer_batch(data), data["responses"].unbind()
    rows = (zip(output[name].unbind(), answers, strict=True) for name in names)
    return torch.cat([row[-len(answer) - 1 : -1] for each in rows for row, answer in each])


def update(worker, loss, epochs=1):
    worker.set_loss_fn(loss)
    start = weights_of(worker.engine.module)
    data = rollouts(num_mini_batch=1, epochs=epochs, calculate_entropy=True)
    metrics = tu.get(worker.train_mini_batch(data), "metrics")
    metrics = {key: torch.tensor(value).flatten().tolist() for key, value in metrics.items()}
    return {"start": start, "end": weights_of(worker.engine.module), "metrics": metrics}


def actor_loss(mode, aggregation="token-mean"):
    policy = PolicyLossConfig(loss_mode=mode, **{"dro_beta": 0.1} if mode == "dro" else {})
    options = {"use_kl_loss": True, "kl_loss_coef": 0.1, "entropy_coeff": 0.1, "loss_agg_mode": aggregation}
    config = ActorConfig(strategy="fsdp2", rollout_n=1, use_dynamic_bsz=True, policy_loss=policy, **options)
    return functools.partial(ppo_loss, config=config)


def worker_like(actor, model_type="language_model", **changes):
    config = actor.config
    engine = dataclasses.replace(config.engine_config, **changes)
    worker = TrainingWorker(dataclasses.replace(config, model_type=model_type, engine_config=engine))
    torch.manual_seed(0)
    worker.reset()
    return worker


def make_trainer(vendor, overrides):
    os.environ["VERL_ENGINE_VENDOR"] = vendor
    with initialize_config_dir(f"{Path(verl.__file__).parent}/trainer/config", version_base=None):
        config = compose("sft_trainer_engine", [*SETTINGS, f"trainer.default_local_dir={vendor}", *overrides])
    torch.manual_seed(0)
    return SFTTrainer(config)


def run(vendor, overrides, modes, with_critic):
    trainer = make_trainer(vendor, overrides)
    actor, start = trainer.training_client, weights_of(trainer.engine.module)
    trainer.fit()
    found = {"sft": {"start": start, "end": weights_of(trainer.engine.module), "metrics": {}}}
    if overrides == LORA:
        found["reference"] = infer(actor, "log_probs", no_lora_adapter=True)
    found["actor"] = infer(actor, "log_probs", "entropy", calculate_entropy=True)
    for number, mode in enumerate(modes):
        found[mode] = update(actor, actor_loss(mode, AGGREGATIONS[number % 3]), epochs=1 if number else 3)
    workers = {"actor": actor}
    if with_critic:
        workers["reference"] = worker_like(actor, forward_only=True)
        found["reference"] = infer(workers["reference"], "log_probs")
        workers["critic"] = critic = worker_like(actor, "value_model")
        found["values"] = infer(critic, "values")
        loss = functools.partial(value_loss, config=CriticConfig(strategy="fsdp2", use_dynamic_bsz=True))
        found["critic"] = update(critic, loss, epochs=3)
    facts = {"engine": type(actor.engine).__module__}
    if vendor == "odc":
        dealers = {name: worker.engine._dealer for name, worker in workers.items()}
        facts["attached"] = [name for name, dealer in dealers.items() if "engine" in vars(dealer)]
        facts["splits"] = {name: SPLITS[dealer] for name, dealer in dealers.items()}
        facts["refusals"] = [
            refusal(actor, strategy="fsdp"),
            refusal(actor, ulysses_sequence_parallel_size=2),
        ]
        for dealer in dealers.values():
            dealer.close()
    return found, facts


def refusal(actor, **changes):
    try:
        worker_like(actor, **changes)
    except UsageError as error:
        return str(error)
    return "accepted"


def join(backend, rank, size, local_rank):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(local_rank), WORLD_SIZE=str(size))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    dist.init_process_group(backend, f"file://{Path.cwd()}/store-{size}", timedelta(seconds=240), size, rank)
    # The entry point has loaded this module: nothing here imports it.
    sys.modules["odc.integrations.verl"].LanguageModelEngine.odc_kwargs = EAGER | {"patience_s": 240}


def count_splits(dealer, *args, run=Dealer.run):
    outputs = run(dealer, *args)
    SPLITS[dealer] += len(dealer.step.plan.splits)
    return outputs


def compare(name, *case):
    warnings = []
    with (
        mock.patch.object(logging.getLogger("odc"), "warning", warnings.append),
        mock.patch.object(Dealer, "run", count_splits),
    ):
        (ours, facts), (stock, _) = run("odc", *case), run("none", *case)
    torch.save((stock, ours, facts | {"warnings": warnings}), f"{name}-{dist.get_rank()}.pt")


def be_rank(rank, size, cases):
    join("gloo", rank, size, rank)
    for name, case in cases.items():
        compare(name, *case)
    dist.barrier()


def main():
    os.chdir(sys.argv[1])
    for size, cases in {2: {"full": ([], MODES, True)}, 3: {"lora": (LORA, ["vanilla"], False)}}.items():
        torch.multiprocessing.start_processes(be_rank, (size, cases), size, start_method="fork")


if __name__ == "__main__":
    main()
