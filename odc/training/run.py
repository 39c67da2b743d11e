"""A whole run, on ranks that have met: load, resume, train, record, save, export."""

import shutil
from contextlib import ExitStack, closing
from pathlib import Path

import torch
import torch.distributed as dist

from odc.comm import Group
from odc.comm.watchdog import Watchdog
from odc.launch.attempts import Job
from odc.launch.signals import Stopped, deferred_signals
from odc.launch.world import World
from odc.training.checkpoints import Contents, Saver
from odc.training.checkpoints.exporting import finish_export
from odc.training.checkpoints.folder import path_of
from odc.training.checkpoints.resuming import Start, resume
from odc.training.config.tree import Config
from odc.training.inputs import Inputs, load_inputs
from odc.training.records.output import Output, check_output
from odc.training.records.progress import Display, introduction, warn
from odc.training.records.recorder import Recorder
from odc.training.trainer import Trainer


def train(config: Config) -> Path:
    """Train on the ranks of the default process group, and return the output folder. Collective.

    After SIGTERM or SIGINT on any rank, all finish the step, save, and raise `Stopped`.
    """
    return run_job(config, Job())


def run_job(config: Config, job: Job, watchdog: Watchdog | None = None) -> Path:
    world = World.form(config.train.device, config.comm.patience_s)
    group, leads = world.group, world.group.rank == 0
    with group.together():
        if leads:
            check_output(config.output, config.checkpoint.resume, job)
        inputs = load_inputs(config)
    with ExitStack() as stack:
        with Trainer(config, inputs, world, watchdog) as trainer:
            contents = Contents(config, inputs, trainer, group)
            # Claimed last, so that a run which is refused leaves no used folder behind.
            with group.together():
                output = (
                    stack.enter_context(closing(Output(config.output, config.checkpoint.resume, job)))
                    if leads
                    else None
                )
            folder, final = group.exchange(output and [str(output.folder), output.final])[0]
            start = resume(Path(folder), final, config, inputs.steps, contents, group)
            if start is None:
                return Path(folder)
            signals = stack.enter_context(deferred_signals())
            with group.together():
                if output:
                    output.begin(config.to_dict())
                    lines = introduction(config, inputs, world, trainer, start.folder, start.notes)
                    print(*lines, sep="\n", flush=True)
            stopped = _take_steps(config, inputs, trainer, contents, group, start, signals)
        if stopped:
            raise stopped  # Only now, or the engine would take it for a failure.
        if leads and trainer.skips:
            warn("The run ended on a non-finite gradient, so its weights may have diverged. Check final/.")
        _export(trainer, inputs, group, contents, start.folder, output)
    return start.folder


def _take_steps(
    config: Config,
    inputs: Inputs,
    trainer: Trainer,
    contents: Contents,
    group: Group,
    start: Start,
    signals: list[int],
) -> Stopped | None:
    every, last, leads = config.checkpoint.every, inputs.steps, group.rank == 0
    root = start.folder / "checkpoints"
    # With a checkpoint of the last step, the run can be extended.
    saves_last = bool(every or config.checkpoint.resume or start.done)
    with ExitStack() as stack:
        saver = stack.enter_context(Saver(root, config.checkpoint, inputs.tokenizer, group))
        if leads:
            recorder = stack.enter_context(closing(Recorder(start.folder, last, start.done)))
            display = stack.enter_context(closing(Display(last, start.done)))
        for result in trainer.steps(start.done + 1):
            step = result.step
            stop, save_failed = _largest(group, signals[0] if signals else 0, saver.has_failed)
            if leads:
                recorder.record(result)
                display.show(result)
            if save_failed:
                saver.wait()
            if stop or (every and step % every == 0) or (step == last and saves_last):
                if leads:
                    recorder.flush()
                saver.save(contents.capture(step))
            if stop and step < last:
                return Stopped(
                    f"Stopped after step {step}, and saved {path_of(root, step)}. To continue, add "
                    f"checkpoint.resume=true output={start.folder}",
                    stop,
                )
    return None


def _largest(group: Group, *values: int) -> list[int]:
    """Each value's maximum over the ranks, so that what one rank has learned makes all act at one step."""
    tensor = torch.tensor(values, dtype=torch.int64)
    dist.all_reduce(tensor, dist.ReduceOp.MAX, group.process_group)
    return tensor.tolist()


def _export(
    trainer: Trainer, inputs: Inputs, group: Group, contents: Contents, folder: Path, output: Output | None
) -> None:
    partial, final = folder / "final.partial", folder / "final"
    if output:
        shutil.rmtree(partial, ignore_errors=True)
    trainer.model.export(partial, trainer.settings.dtype)
    with group.together():
        if output:
            finish_export(partial, final, inputs.tokenizer)
            output.finish(inputs.steps, contents.identity)
            print(f"Saved {final}. Curves: tensorboard --logdir {folder / 'tensorboard'}", flush=True)
