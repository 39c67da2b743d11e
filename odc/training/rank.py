"""A rank of `odc train` or `odc compare`, from meeting the others to its exit code."""

import dataclasses
import os
import signal
from collections.abc import Sequence
from contextlib import closing
from datetime import timedelta

import torch
import torch.distributed as dist

from odc.comm import Group
from odc.comm.watchdog import Watchdog
from odc.errors import CommError, UsageError
from odc.launch import phases
from odc.launch.attempts import Attempt, Job
from odc.launch.failures import Failures
from odc.launch.rendezvous import join
from odc.launch.signals import STOP_SIGNALS, Stopped
from odc.launch.terminal import drop_unwritable_output, say
from odc.launch.world import resolve_device
from odc.models.abilities import describe
from odc.training.agreement import check_settings
from odc.training.checkpoints.resuming import as_resumed
from odc.training.compare.study import Study
from odc.training.compare.turns import configs_of, run_study
from odc.training.config.text import read_arguments
from odc.training.config.tree import Config, without_passwords
from odc.training.inputs import check_longest, load_inputs, may_share
from odc.training.records.output import check_output
from odc.training.run import check_instruments, run_job
from odc.yaml_text import to_yaml

_LAST_WAIT = timedelta(seconds=60)


def check_run(config: Config, ranks: int, show: bool) -> None:
    """The checks of `--dry-run`."""
    resolve_device(config.train.device)
    check_output(config.output, config.checkpoint.resume, Job())
    config = as_resumed(config)
    inputs = load_inputs(config)
    check_instruments(config, inputs, ranks, leads=show)
    if config.train.microbatch_tokens != "auto":
        check_longest(inputs, config.train.microbatch_tokens, ranks, may_share(config, inputs.model))
    if show:
        print(to_yaml(without_passwords(config.to_dict())), describe(inputs.model), sep="", end="")


def be_a_rank(
    launcher: str, is_own: bool, arguments: Sequence[str], dry_run: bool, study: Study | None = None
) -> int:
    """`is_own` says that `odc train` has started this rank, as torchrun would."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Before the first step there is nothing to save.
    phases.begin("Meeting the other ranks")
    attempt = Attempt()
    if attempt.follows_mistake:
        return 2  # torchrun restarts whatever the exit code, but the mistake has been named.
    store = join(launcher)
    assert dist.group.WORLD is not None
    group = Group(dist.group.WORLD, torch.device("cpu"))
    failures, code = Failures(store, group, attempt.announce), 0
    try:
        with group.together():
            values = read_arguments(arguments)
            configs = configs_of(study, values) if study else {"": Config.from_dict(values)}
            config = next(iter(configs.values()))
            if config.launch.max_restarts and not study and "TORCHELASTIC_RUN_ID" not in os.environ:
                raise UsageError(
                    f"launch.max_restarts cannot restart the ranks of {launcher}. Use torchrun "
                    "--max-restarts, or requeue the job with checkpoint.resume=true."
                )
            if dry_run:
                check_run(config, group.size, show=group.rank == 0)
        if dry_run:
            check_settings(config, group)
        else:
            watched = dataclasses.replace(group, timeout_s=config.comm.timeout_s)
            with closing(Watchdog(watched, lambda reason: failures.fail(CommError(reason)))) as watchdog:
                if study:
                    run_study(study, configs, watchdog)
                else:
                    run_job(config, attempt.job, watchdog)
    except Stopped as stop:
        # To torchrun, success is the only way to say that no restart is wanted.
        code = 0 if attempt.would_restart and not is_own else 128 + stop.signal
        if group.rank == 0:
            say(str(stop))
            attempt.announce(code)
    except BaseException as error:
        failures.fail(error)
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    failures.close()
    # A launcher kills all ranks when one exits with a signal's code, and rank 0 may serve the store.
    dist.monitored_barrier(timeout=_LAST_WAIT)
    dist.destroy_process_group()
    drop_unwritable_output()
    return code
