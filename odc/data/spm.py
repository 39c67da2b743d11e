"""Turns a SentencePiece model into a `tokenizers` one, so that training and the exported files share it.

transformers' converters assume the whitespace settings of particular models. This one reads the file's.
"""

import re
from typing import Any

import sentencepiece
import tokenizers
from sentencepiece import sentencepiece_model_pb2
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

_SPACE = "\u2581"
_CHECK = "The cat sat on the mat, and 12 more followed."


def convert(serialized: bytes) -> tuple[tokenizers.Tokenizer, dict[str, str]]:
    """The tokenizer, and its special tokens by name."""
    original = sentencepiece.SentencePieceProcessor(model_proto=serialized)
    proto = sentencepiece_model_pb2.ModelProto.FromString(serialized)  # type: ignore[attr-defined]
    ids = {
        "bos": original.bos_id(),
        "eos": original.eos_id(),
        "unk": original.unk_id(),
        "pad": original.pad_id(),
    }
    special = {f"{name}_token": original.id_to_piece(index) for name, index in ids.items() if index >= 0}

    symbols = [piece.piece for piece in proto.pieces if piece.type == piece.USER_DEFINED]
    symbols.sort(key=len, reverse=True)
    backend = tokenizers.Tokenizer(_model(proto, original.unk_id(), bool(symbols)))
    backend.normalizer = _normalizer(proto.normalizer_spec, symbols)
    splits = []
    if symbols:
        splits.append(pre_tokenizers.Split(tokenizers.Regex("|".join(map(re.escape, symbols))), "isolated"))
    if isinstance(backend.model, models.Unigram) and proto.trainer_spec.byte_fallback:
        # Text that spells a byte's piece, such as <0x41>, must not be read as that byte.
        splits.append(pre_tokenizers.Split(tokenizers.Regex("<(?=0x[0-9A-F]{2}>)"), "merged_with_previous"))
    if splits:
        backend.pre_tokenizer = splits[0] if len(splits) == 1 else pre_tokenizers.Sequence(splits)
    strip = [decoders.Strip(" ", left=1)] if proto.normalizer_spec.add_dummy_prefix else []
    backend.decoder = decoders.Sequence(
        [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), *strip]
    )
    controls = [piece.piece for piece in proto.pieces if piece.type == piece.CONTROL]
    backend.add_special_tokens([*controls, *special.values()])
    if bos := special.get("bos_token"):
        backend.post_processor = processors.TemplateProcessing(
            single=[bos, "$A"], pair=[bos, "$A", bos, "$B"], special_tokens=[(bos, ids["bos"])]
        )
    if backend.encode(_CHECK, add_special_tokens=False).ids != original.encode(_CHECK):
        raise ValueError("its settings have no equivalent in a Hugging Face tokenizer.")
    return backend, special


def _model(proto: Any, unknown: int, has_symbols: bool) -> models.Model:
    spec = proto.trainer_spec
    if spec.model_type == spec.UNIGRAM:
        return models.Unigram(
            [(each.piece, each.score) for each in proto.pieces], unknown, spec.byte_fallback
        )
    if spec.model_type != spec.BPE:
        raise ValueError("only unigram and BPE models are supported.")
    vocab = {each.piece: index for index, each in enumerate(proto.pieces)}
    # SentencePiece stores no merges: it joins whichever neighbours make the piece with the best score.
    merges = [
        (each.piece[:cut], each.piece[cut:])
        for each in sorted(proto.pieces, key=lambda each: -each.score)
        if each.type == each.NORMAL
        for cut in range(len(each.piece) - 1, 0, -1)
        if each.piece[:cut] in vocab and each.piece[cut:] in vocab
    ]
    return models.BPE(
        vocab,
        merges,
        unk_token=proto.pieces[unknown].piece,
        fuse_unk=True,
        byte_fallback=spec.byte_fallback,
        ignore_merges=has_symbols,  # No merge leads to a user-defined symbol.
    )


def _normalizer(spec: Any, symbols: list[str]) -> normalizers.Normalizer:
    steps: list[normalizers.Normalizer] = []
    if spec.precompiled_charsmap:
        rules = normalizers.Precompiled(spec.precompiled_charsmap)
        # SentencePiece keeps user-defined symbols, such as a newline, from its rules. Here they hide behind
        # a noncharacter and a private code point meanwhile.
        changed = [symbol for symbol in symbols if rules.normalize_str(symbol) != symbol]
        masks = {symbol: f"\ufdd0{chr(0xF0000 + index)}" for index, symbol in enumerate(changed)}
        steps += [normalizers.Replace(symbol, mask) for symbol, mask in masks.items()]
        steps += [rules, *(normalizers.Replace(mask, symbol) for symbol, mask in masks.items())]
    if spec.remove_extra_whitespaces:
        steps.append(normalizers.Replace(tokenizers.Regex(r"\A +| +\z|(?<= ) +"), ""))
    if spec.add_dummy_prefix:
        steps.append(normalizers.Prepend(_SPACE))
    return normalizers.Sequence([*steps, normalizers.Replace(" ", _SPACE)])
