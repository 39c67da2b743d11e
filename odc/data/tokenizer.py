"""Hugging Face and SentencePiece tokenizers behind one small class."""

import hashlib
import json
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from odc.errors import UsageError
from odc.limits import check_model_sizes

_VOCABULARIES = (
    "tokenizer.json",
    "tokenizer.model",
    "spiece.model",
    "vocab.json",
    "vocab.txt",
    "tekken.json",
)
# A bare tokenizer.json does not say which of its tokens begin and end a text.
_USUAL_NAMES = {
    "bos_token": ("<s>", "<bos>", "<|begin_of_text|>", "<|startoftext|>", "<|bos|>", "[BOS]"),
    "eos_token": ("</s>", "<eos>", "<|end_of_text|>", "<|endoftext|>", "<|eos|>", "[EOS]", "<|im_end|>"),
}
_CHECK = (
    "I'LL  pay $12345.60, or caf\u00e9 cafe\u0301 \u65e5\u672c!\n\n\tdef f(x):\r\n        return x_1 + 2020 "
)


class Tokenizer:
    """Made by `load_tokenizer`."""

    def __init__(
        self, backend: tokenizers.Tokenizer, special_tokens: dict[str, str], pretrained: Any = None
    ) -> None:
        self.special_tokens = special_tokens
        self.chat_template: str | dict[str, str] | None = getattr(pretrained, "chat_template", None)
        self.vocab_size: int = max(backend.get_vocab().values()) + 1
        self.bos_id = self._special_id(backend, "bos_token")
        self.eos_id = self._special_id(backend, "eos_token")
        self._pretrained = pretrained
        self._definition: str = backend.to_str()
        self._backend = tokenizers.Tokenizer.from_str(self._definition)
        self._backend.no_truncation()
        self._backend.no_padding()
        added, bare = (self._backend.encode("a", add_special_tokens=add).ids for add in (True, False))
        self.adds_bos = added[:1] == [self.bos_id] and bare[:1] != [self.bos_id]
        # It only adds special tokens, but would also trim the spaces out of offsets.
        self._backend.post_processor = None

    def _special_id(self, backend: tokenizers.Tokenizer, name: str) -> int | None:
        return backend.token_to_id(self.special_tokens[name]) if name in self.special_tokens else None

    def encode(self, text: str) -> tokenizers.Encoding:
        """The tokens of `text`, with none added."""
        # Unlike `encode`, this releases the interpreter's lock.
        return self._backend.encode_batch([text], add_special_tokens=False)[0]

    def decode(self, ids: Iterable[int], *, skip_special_tokens: bool = False) -> str:
        return self._backend.decode([int(each) for each in ids], skip_special_tokens=skip_special_tokens)

    @cached_property
    def control_tokens(self) -> list[str]:
        """The tokens that can end a turn."""
        added = self._backend.get_added_tokens_decoder().values()
        names = {token.content for token in added if token.special or token.content.startswith("<|")}
        return sorted(names | {self.special_tokens.get("eos_token", "")} - {""})

    def template_advice(self) -> str:
        """The sentence that tells a user which built-in template suits this tokenizer."""
        name = "chatml" if "<|im_end|>" in self.control_tokens else "plain"
        return f"Set data.chat_template={name}, or to a Jinja file of your own."

    def fingerprint(self) -> str:
        """Changes with anything that changes the ids."""
        settings = json.dumps([self.special_tokens, self.chat_template], sort_keys=True)
        return hashlib.sha256((self._definition + settings).encode()).hexdigest()

    def save(self, folder: str | Path) -> None:
        """Write files from which `AutoTokenizer` gives the same ids, with the current chat template.

        Write the model's config.json first, since it has a say in how they are loaded.
        """
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        settings = folder / "tokenizer_config.json"
        if self._pretrained is not None:
            self._pretrained.chat_template = self.chat_template
            self._pretrained.save_pretrained(folder)
        else:
            (folder / "tokenizer.json").write_text(self._definition, encoding="utf-8")
            settings.write_text(
                json.dumps({"tokenizer_class": "PreTrainedTokenizerFast", **self.special_tokens})
            )
            if isinstance(self.chat_template, str):
                (folder / "chat_template.jinja").write_text(self.chat_template, encoding="utf-8")
        if (folder / "config.json").is_file() and not self._loads_from(folder):
            # For some model types, such as qwen2, transformers replaces the saved rules with that family's
            # own, unless there is an `auto_map`. An empty one names no code.
            saved = json.loads(settings.read_text(encoding="utf-8"))
            settings.write_text(json.dumps({**saved, "auto_map": {"AutoTokenizer": [None, None]}}, indent=2))
            if not self._loads_from(folder):
                raise UsageError(
                    f"AutoTokenizer gives other ids from {folder}. Load its tokenizer.json directly."
                )

    def _loads_from(self, folder: Path) -> bool:
        return _from_pretrained(str(folder)).encode(_CHECK).ids == self.encode(_CHECK).ids


def has_tokenizer(folder: Path) -> bool:
    """Whether a model's folder holds a tokenizer."""
    return any((folder / name).is_file() for name in _VOCABULARIES)


def load_tokenizer(path: str, where: str = "model.tokenizer") -> Tokenizer:
    """Load a Hugging Face folder or hub id, a tokenizer.json or a SentencePiece model. No remote code."""
    local = Path(path).expanduser()
    if local.is_dir() and not has_tokenizer(local):
        raise UsageError(f"{where}: {path} holds no tokenizer.json or tokenizer.model.")
    if not local.exists() and (path.startswith(("/", ".", "~")) or local.suffix in (".json", ".model")):
        raise UsageError(f"{where}: {path} does not exist.")
    try:
        if local.name == "tokenizer.json" and local.with_name("tokenizer_config.json").is_file():
            return _from_pretrained(str(local.parent))
        if local.is_file():
            return _from_json(local) if local.suffix == ".json" else _from_sentencepiece(local)
        if (local / "tokenizer.model").is_file() and not any(local.glob("tokenizer*.json")):
            return _from_sentencepiece(local / "tokenizer.model")
        return _from_pretrained(str(local) if local.exists() else path)
    except Exception as error:  # `tokenizers` raises plain `Exception`s, and transformers many kinds.
        reason = " ".join(str(error).split())[:400]
        raise UsageError(
            f"{where}: cannot load {path} as a Hugging Face folder or hub id, a tokenizer.json "
            f"or a SentencePiece model: {reason}"
        ) from error


def _from_pretrained(path: str) -> Tokenizer:
    from transformers import AutoTokenizer

    if (config := Path(path, "config.json")).is_file():  # AutoTokenizer builds the model's config from it.
        check_model_sizes(json.loads(config.read_bytes()))
    pretrained = AutoTokenizer.from_pretrained(path, trust_remote_code=False)
    if not hasattr(pretrained, "backend_tokenizer"):
        raise ValueError(
            f"{type(pretrained).__name__} cannot map tokens to characters. Use a tokenizer.json."
        )
    backend = pretrained.backend_tokenizer
    if backend.get_vocab_size(with_added_tokens=False) <= len(pretrained.all_special_ids):
        raise ValueError("it has no vocabulary.")  # transformers builds an empty one from a config alone.
    # The code that it names is not loaded, so will not be saved.
    pretrained.init_kwargs.pop("auto_map", None)
    special = {name: token for name, token in pretrained.special_tokens_map.items() if isinstance(token, str)}
    return Tokenizer(backend, special, pretrained)


def _from_json(file: Path) -> Tokenizer:
    backend = tokenizers.Tokenizer.from_file(str(file))
    special = {}
    for name, usual in _USUAL_NAMES.items():
        if found := [token for token in usual if backend.token_to_id(token) is not None]:
            special[name] = found[0]
    # As transformers will when it loads the saved files.
    backend.add_special_tokens(list(special.values()))
    return Tokenizer(backend, special)


def _from_sentencepiece(file: Path) -> Tokenizer:
    from odc.data.spm import convert

    return Tokenizer(*convert(file.read_bytes()))
