"""What the soak trains, and in which layouts."""

import json
import random
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from odc.yaml_text import to_yaml

_ROWS, _VOCABULARY = 4000, 256
_LONGEST = 48


@dataclass(frozen=True)
class Case:
    """A layout. All of them steal work."""

    ranks: tuple[int, ...] = (2, 1)
    """On each host, or added up on one."""
    accumulate: str = "daemon"
    policy: str = "lb-mini"
    microbatch_tokens: int = _LONGEST
    sharding: dict[str, Any] = field(default_factory=dict)
    deterministic: bool = False


CASES = {
    "daemon": Case(),
    "direct": Case(accumulate="direct"),
    "hybrid": Case(ranks=(2, 2), sharding={"type": "hybrid", "group_size": 2}),
    "split": Case(policy="lb-split", microbatch_tokens=_LONGEST // 2),  # Long samples must be split.
    "deterministic": Case(deterministic=True),
}


@dataclass(frozen=True)
class Recipe:
    """Runs of one recipe must agree. Each has a folder in `root`, with its config, output, log and notes."""

    root: Path
    seed: int = 0
    device: str = "cpu"
    timeout_s: float = 30.0

    def write_rows(self) -> None:
        """Uneven lengths, and tokens that follow a noisy rule, so that there is something to learn."""
        rng = random.Random(self.seed)
        with (self.root / "rows.jsonl").open("w") as file:
            for _ in range(_ROWS):
                length = min(2 + int(rng.lognormvariate(2.3, 1.0)), _LONGEST)
                ids = [rng.randrange(_VOCABULARY)]
                while len(ids) < length:
                    ids.append((ids[-1] + rng.randint(1, 8)) % _VOCABULARY)
                file.write(json.dumps({"input_ids": ids}) + "\n")

    def reference(self, name: str, case: Case, steps: int) -> dict[str, Any]:
        """The undisturbed run. Where rounding is allowed it has one rank, and so shares no bug with ODC."""
        return self._config(name, case if case.deterministic else Case(ranks=(1,)), steps)

    def disturbed(
        self, name: str, case: Case, steps: int, transport: str | dict[str, Any], sabotage: str | None = None
    ) -> dict[str, Any]:
        config = self._config(name, case, steps)
        options = {"inner": transport, "notes": str(self.root / name), "seed": self.seed}
        config["comm"]["transport"] = {"type": "delayed", **options, "sabotage": sabotage}
        return config | {"plugins": ["tools.soak.plugin"], "objective": "delayed-sft"}

    def _config(self, name: str, case: Case, steps: int) -> dict[str, Any]:
        (self.root / name).mkdir(exist_ok=True)
        # Slots smaller than a layer's shard, so that senders fill the inboxes and wait.
        inbox = {"slot_bytes": 8192} if case.accumulate == "daemon" else {}
        # AdamW has the more state to resume, but it blows the rounding of small gradients up.
        optimizer = {"type": "adamw", "lr": 1e-3} if case.deterministic else {"type": "sgd", "lr": 0.03}
        layers = 3 if self.device == "cuda" else 1  # Only on a GPU do the transfers of layers overlap.
        # At a GPU's price for a microbatch, these samples would leave nothing to steal.
        cost = {"type": "flops", "overhead_tokens": 0}
        return {
            "model": {"preset": "tiny", "overrides": {"num_hidden_layers": layers}},
            "data": {"path": str(self.root / "rows.jsonl"), "cache_dir": str(self.root / "cache")},
            "train": {
                "steps": steps,
                "global_batch_size": 4,
                "microbatch_tokens": case.microbatch_tokens,
                "device": self.device,
                "dtype": "fp32",
                "clip_norm": None,
                "seed": self.seed,
                "deterministic": case.deterministic,
            },
            "optim": optimizer | {"schedule": "constant"},
            # Stealing changes how samples are packed, which rounds differently.
            "balance": {"type": case.policy, "steal": sum(case.ranks) > 1, "cost": cost},
            "sharding": case.sharding,
            "comm": {"accumulate": {"type": case.accumulate, **inbox}, "timeout_s": self.timeout_s},
            "launch": {"ranks": sum(case.ranks)},
            "output": str(self.root / name / "output"),
        }


def write_config(config: dict[str, Any]) -> Path:
    """Beside its output."""
    path = Path(config["output"]).with_name("config.yaml")
    path.write_text(to_yaml(config))
    return path
