"""The `data:` section of a config."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from annotated_types import Gt

from odc.data.columns import mapped_fields
from odc.data.rows import RowError
from odc.data.templates import check_variables
from odc.errors import UsageError


@dataclass(frozen=True)
class DataOptions:
    """Where the rows are, and how they become samples."""

    path: str | None = None
    """A file, a folder or a glob."""
    eval_path: str | None = None
    max_length: Annotated[int, Gt(1)] = 8192
    """The most tokens in a sample."""
    overlong: Literal["truncate", "drop", "error"] = "truncate"
    shuffle: bool = True
    columns: dict[str, str] = field(default_factory=dict)
    """The column that holds each field, such as `{"prompt": "article", "completion": "summary"}`."""
    chat_template: str | None = None
    """Replaces the tokenizer's: `chatml`, `plain`, `none`, a Jinja file or Jinja source."""
    cache_dir: str | None = None
    """By default `odc` in the user's cache folder."""
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    """Variables for the template, such as `enable_thinking`. A row's column of this name goes on top."""
    turns: Literal["together", "each"] = "together"
    """`each` makes a sample of every assistant turn, in the context that it has at inference."""
    ignored_keys: tuple[str, ...] = ()
    """Columns and keys of messages to pass over, though they look like masks, weights or media."""

    def __post_init__(self) -> None:
        mapped_fields(self.columns)
        try:
            check_variables(self.chat_template_kwargs, "data.chat_template_kwargs")
        except RowError as error:
            raise UsageError(str(error)) from None
