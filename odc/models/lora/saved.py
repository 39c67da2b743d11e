"""Continuing from a saved PEFT adapter: checking that it fits the model, and reading a rank's rows of it."""

import dataclasses
import logging
import math
import os
import re
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from odc.errors import UsageError
from odc.models.hf_config import Settings, read_json
from odc.models.hub import local_folder
from odc.models.lora.options import Lora
from odc.models.lora.peft_format import PREFIX, matrix_keys
from odc.models.lora.sites import Site, is_named, shortest_names, targeted
from odc.models.names import Names
from odc.models.weights.exporting import ADAPTER_CONFIG, ADAPTER_FILE
from odc.models.weights.loading import headers_in, some, stored_headers
from odc.models.weights.shards import Shard
from odc.models.weights.source_folder import SourceFolder

# These settings change what an adapter computes.
_VARIANTS = ("use_dora", "use_qalora", "use_bdlora", "alora_invocation_tokens", "layer_replication")
# Every other initialization also changes the base model's weights.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_COMPARED_TENSORS = 64


class SavedAdapter:
    """The adapter that `options.path` names. It raises UsageError unless that fits `model`."""

    def __init__(self, options: Lora, sites: list[Site], names: Names, model: nn.Module) -> None:
        assert options.path is not None
        self._where = f"model.lora.path={options.path!r}"
        folder = local_folder(options.path, "model.lora.path", [ADAPTER_CONFIG, ADAPTER_FILE])
        if missing := [name for name in (ADAPTER_CONFIG, ADAPTER_FILE) if not (folder / name).exists()]:
            raise UsageError(
                f"{self._where} has no {missing[0]}. Name a folder that PEFT's save_pretrained wrote, with "
                "safetensors: pickled weights are never read."
            )
        self._config = read_json(folder / ADAPTER_CONFIG)
        self._refuse_variants()
        self.headers = list(headers_in(folder / ADAPTER_FILE))
        in_towers = [each for each in self.headers if names.is_in_tower(each.key)]
        if any(".lora_A." not in each.key and each.read().any() for each in in_towers):
            raise self._unsupported(f"has trained {some(list(names.towers))}, which ODC only carries along")
        self._tensors = {_tail(each.key): each for each in self.headers if not names.is_in_tower(each.key)}
        ranks = self._find_ranks(sites)
        self._check_tensors(ranks, names, model)
        self._check_tie(names)
        self.options = self._options_for(ranks, sites, names, options)
        """`options` with the adapter's own settings. They name no path, so they hold wherever it moves."""

    def check_base(self, origin: str | None, source: SourceFolder | None) -> None:
        """Two fine-tunes of a model differ only in values, which are compared if the base is a folder."""
        base = self._config.get("base_model_name_or_path")
        if not base or not isinstance(base, str) or base == origin or source is None:
            return
        try:
            theirs = {each.key: each for each in stored_headers(Path(base))} if os.path.isdir(base) else {}
        except UsageError:
            theirs = {}
        common = [each for each in source.loaded if each.key in theirs]
        for ours in common[:: max(1, len(common) // _COMPARED_TENSORS)]:
            if not torch.equal(*(each.read(range(1)).bfloat16() for each in (ours, theirs[ours.key]))):
                raise self._of_another_model(f"its base has other values in {ours.key}")
        if not common and not (dist.is_initialized() and dist.get_rank() > 0):
            logging.getLogger("odc").warning(
                f"{self._where} was made for {base}, and model.path is {origin}. Their shapes agree, "
                "but check that they are the same model."
            )

    def read_into(self, shards: dict[str, Shard]) -> None:
        """`shards` go by PEFT's keys. An embedding that the adapter lacks keeps the model's values."""
        for key, shard in shards.items():
            if header := self._tensors.get(_tail(key)):
                shard.local.copy_(header.read(shard.rows))

    def _refuse_variants(self) -> None:
        config = self._config
        if config.get("peft_type") != "LORA":
            raise self._unsupported(f"has peft_type={config.get('peft_type')!r}")
        if key := next(filter(config.get, _VARIANTS), None):
            raise self._unsupported(f"has {key}={config[key]!r}")
        if config.get("init_lora_weights", True) not in _PLAIN_STARTS:
            raise self._unsupported(f"has init_lora_weights={config['init_lora_weights']!r}")

    def _setting(self, key: str, patterns: str | None = None, name: str = "") -> float:
        """The adapter's `r` or `lora_alpha`, or its exception for the layer `name`."""
        try:
            exceptions = (self._config.get(patterns) if patterns else None) or {}
            found = (value for each, value in exceptions.items() if re.match(rf"(.*\.)?({each})$", name))
            return Settings({key: next(found, self._config.get(key))}).number(key)
        except (UsageError, AttributeError, re.error):
            raise UsageError(f"{self._where}: {ADAPTER_CONFIG} has no valid {key}. Save it again.") from None

    def _list(self, key: str) -> list[str]:
        return [str(each) for each in value] if isinstance(value := self._config.get(key), list) else []

    def _find_ranks(self, sites: list[Site]) -> dict[Site, int]:
        """The adapted sites. A linear layer's tensors have its name, but experts' tell only their module."""
        narrowed = self._config.get("layers_to_transform") is not None or self._config.get("exclude_modules")
        modules = [] if narrowed else self._list("target_modules")
        ranks = {}
        for site in sites:
            if site.experts:
                is_adapted = is_named(site.name, self._list("target_parameters"))
            else:
                is_stored = _tail(matrix_keys([site])[site]["a"]) in self._tensors
                is_adapted = is_stored or is_named(site.name, modules)
            if is_adapted:
                ranks[site] = int(self._setting("r", "rank_pattern", site.name))
        return ranks

    def _check_tensors(self, ranks: dict[Site, int], names: Names, model: nn.Module) -> None:
        shapes: dict[str, tuple[int, ...]] = {
            _tail(key): site.shapes(ranks[site])[matrix]
            for site, keys in matrix_keys(list(ranks)).items()
            for matrix, key in keys.items()
        }
        missing = [name for name in shapes if name not in self._tensors]
        shapes |= {_tail(name): model.get_parameter(ours).shape for name, ours in names.embeddings.items()}
        if unexpected := [header.key for name, header in self._tensors.items() if name not in shapes]:
            raise UsageError(
                f"{self._where} has {some(unexpected)}, for which the model has no adapter. If it was made "
                "for another model, set model.path to that. Otherwise merge it into its base with PEFT, and "
                "set model.path to the result."
            )
        if missing or not ranks:
            raise self._of_another_model(f"it lacks {some(missing) or 'all adapters'}")
        for name, header in self._tensors.items():
            header.require_floats()
            if header.shape != tuple(shapes[name]):
                raise self._of_another_model(f"{name} has shape {header.shape}, not {tuple(shapes[name])}")

    def _check_tie(self, names: Names) -> None:
        """Unless it is told otherwise, PEFT unties a head and an embedding that it trains."""
        tied = [
            name for name, ours in names.embeddings.items() if [*names.embeddings.values()].count(ours) > 1
        ]
        stored = [self._tensors[_tail(name)] for name in tied if _tail(name) in self._tensors]
        if not stored or self._config.get("ensure_weight_tying"):
            return
        if len(stored) == 1 or not torch.equal(stored[0].read(), stored[1].read()):
            raise self._unsupported(f"has untied {tied[0]} from {tied[1]}")

    def _options_for(self, ranks: dict[Site, int], sites: list[Site], names: Names, given: Lora) -> Lora:
        def scale(rank: float, alpha: float) -> float:
            return alpha / (math.sqrt(rank) if self._config.get("use_rslora") else rank)

        rank, alpha = int(self._setting("r")), self._setting("lora_alpha")
        for site, its_rank in ranks.items():
            its_scale = scale(its_rank, self._setting("lora_alpha", "alpha_pattern", site.name))
            is_usual = its_rank == rank or (site.halves and its_rank == 2 * rank)
            if not is_usual or not math.isclose(its_scale, scale(rank, alpha)):
                raise self._unsupported(f"gives {site.name} a rank or an alpha of its own")
        chosen = [name for site in ranks for name in ([site.name] if ranks[site] == rank else site.halves)]
        others = {name for site in sites for name in (site.name, *site.halves)}.difference(chosen)
        own: dict[str, Any] = {
            "rank": rank,
            "alpha": alpha * math.sqrt(rank) if self._config.get("use_rslora") else alpha,
            "targets": tuple(shortest_names(chosen, list(others))),
        }
        agrees = {
            "rank": given.rank in (Lora.rank, rank),
            "alpha": given.alpha in (Lora.alpha, alpha),
            "targets": given.targets is None or targeted(sites, given.targets, rank) == ranks,
        }
        if key := next((key for key in own if not agrees[key]), None):
            raise UsageError(
                f"model.lora.{key}={getattr(given, key)}, but {self._where} has {own[key]}. Leave it out."
            )
        embeddings = given.embeddings or any(_tail(name) in self._tensors for name in names.embeddings)
        return dataclasses.replace(given, **own, embeddings=embeddings, path=None, experts="auto")

    def _of_another_model(self, problem: str) -> UsageError:
        base = self._config.get("base_model_name_or_path") or "the model that it was trained on"
        return UsageError(
            f"{self._where} is an adapter of another model: {problem}. Set model.path to {base}."
        )

    def _unsupported(self, problem: str) -> UsageError:
        return UsageError(
            f"{self._where} {problem}, so it cannot be continued. Merge it into its base with PEFT, and set "
            "model.path to the result."
        )


def _tail(key: str) -> str:
    """`key` without the path to the text model, which depends on the class that the adapter was put on."""
    return re.sub(r"^((model|language_model|transformer)\.)+", "", key.removeprefix(PREFIX))
