"""A whole run, on ranks that have met: load, resume, train, record, save, export."""

from contextlib import ExitStack, closing
from pathlib import Path

from odc.comm import Group
from odc.comm.watchdog import Watchdog
from odc.errors import Unavailable
from odc.launch import phases
from odc.launch.attempts import Job
from odc.launch.signals import Stopped, deferred_signals
from odc.launch.terminal import say, warn
from odc.launch.world import World
from odc.training.agreement import check_inputs, check_settings
from odc.training.callbacks import Run
from odc.training.checkpoints import Contents, Saver
from odc.training.checkpoints.disk_space import DiskSpace
from odc.training.checkpoints.identity import as_json
from odc.training.checkpoints.resuming import as_resumed, resume
from odc.training.checkpoints.saver import check_shared
from odc.training.checkpoints.tokenizer_files import add_tokenizer
from odc.training.config.text import RECORD_KEY
from odc.training.config.tree import Config, without_passwords
from odc.training.inputs import Inputs, load_inputs
from odc.training.loop import Loop
from odc.training.records.output import Output, check_output
from odc.training.records.progress import introduction
from odc.training.records.recorder import Recorder
from odc.training.records.resolved import resolved
from odc.training.trainer import Trainer


def train(config: Config) -> Path:
    """Train on the ranks of the default process group, and return the output folder. Collective.

    After SIGTERM or SIGINT on any rank, all finish the step, save, and raise `Stopped`.
    """
    return run_job(config, Job())


def run_job(config: Config, job: Job, watchdog: Watchdog | None = None) -> Path:
    phases.begin("Setting up the devices")
    world = World.form(config.train.device, config.comm.patience_s)
    group, leads = world.group, world.group.rank == 0
    check_settings(config, group)
    with group.together():
        if leads:
            check_output(config.output, config.checkpoint.resume, job)
        config = as_resumed(config)
        inputs = load_inputs(config)
        check_instruments(config, inputs, group.size, leads)
    phases.begin("Checking the inputs and the kernels")
    check_inputs(inputs, group)
    with ExitStack() as stack:
        output = space = recorder = None
        with Trainer(config, inputs, world, watchdog) as trainer:
            phases.begin("Preparing the output folder")
            contents = Contents(config, inputs, trainer, group)
            # Claimed last, so that a run which is refused leaves no used folder behind.
            with group.together():
                if leads:
                    output = stack.enter_context(
                        closing(Output(config.output, config.checkpoint.resume, job))
                    )
            folder = Path(group.exchange(output and str(output.folder))[0])
            start = resume(folder, output.final if output else None, config, inputs.steps, contents, group)
            if start is None:
                return folder
            if start.saves:
                check_shared(folder, group)
            signals = stack.enter_context(deferred_signals())
            with group.together():
                if output:
                    space = DiskSpace(folder, config, trainer, inputs.tokenizer, group.size, start.saves)
                    stack.callback(space.release)
                    record = without_passwords(config.to_dict()) | {"output": str(folder)}
                    record[RECORD_KEY] = resolved(config, inputs, world, trainer)
                    output.begin(record)
                    say("\n".join(introduction(config, inputs, world, trainer, folder, start.notes)))
                    phases.begin("Starting the logs")
                    run = Run(folder, output.id, as_json(record), inputs.steps, start.done)
                    recorder = stack.enter_context(Recorder(config.callbacks, run, space.spare_bytes))
            loop = Loop(config, trainer, contents, start, inputs.steps, signals, recorder)
            ending = loop.run(Saver(loop.root, config.checkpoint, inputs.tokenizer, group))
        phases.end()  # A resumed run may have had no step left.
        is_interrupted = isinstance(ending, Stopped | Unavailable)
        if recorder and space:
            if loop.step < inputs.steps and not is_interrupted:
                say(f"The callback {recorder.stopped_by} has ended the run after step {loop.step}.")
            recorder.flush()
            space.release()
        if not is_interrupted:
            _export(trainer, inputs, loop.step, group, contents, folder, output)
        if recorder:
            recorder.end("interrupted" if is_interrupted else "finished")
        group.exchange(None)  # A callback may take its time, as to upload the model.
    if ending:
        raise ending  # Only now, or the engine would take a stop for a failure.
    return folder


def check_instruments(config: Config, inputs: Inputs, ranks: int, leads: bool) -> None:
    """Only rank 0 runs the callbacks, so only it needs their packages."""
    config.profile.check(inputs.steps, ranks)
    for callback in config.callbacks if leads else ():
        callback.check(config, inputs)


def _export(
    trainer: Trainer,
    inputs: Inputs,
    step: int,
    group: Group,
    contents: Contents,
    folder: Path,
    output: Output | None,
) -> None:
    trainer.check_weights(step)
    partial = folder / "final.partial"
    if output and trainer.skips:
        warn("The run ended on a non-finite gradient, so its weights may have diverged. Check final/.")
    trainer.model.export(partial, trainer.settings.dtype)
    with group.together():
        if output:
            add_tokenizer(partial, inputs.tokenizer)
            output.finish(partial, step, contents.identity, is_doubtful=trainer.skips > 0)
            say(f"Saved {folder / 'final'}. Curves: tensorboard --logdir {folder / 'tensorboard'}")
