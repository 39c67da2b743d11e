import json
from pathlib import Path

import pytest
import sentencepiece
from transformers import AutoTokenizer

from odc.data import load_tokenizer
from odc.data.demo import write_demo
from odc.data.tokenizer import has_tokenizer
from odc.errors import UsageError
from tests.data.helpers import CHATML, SENTENCES, byte_level, targets, turns

TEXTS = [*SENTENCES, "  The  capital\n\tis \ufb01ne ", "é日本🙂 2024", "<sep>Paris<sep> is", "", "a<0x41>"]


def train_sentencepiece(folder, **options):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(SENTENCES * 5),
        model_prefix=str(folder / "tokenizer"),
        vocab_size=320,
        hard_vocab_limit=False,
        minloglevel=2,
        **options,
    )
    return str(folder / "tokenizer.model")


@pytest.mark.parametrize("model_type", ["unigram", "bpe"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"byte_fallback": True, "normalization_rule_name": "identity", "remove_extra_whitespaces": False},
        {"add_dummy_prefix": False, "bos_id": -1},
        {"user_defined_symbols": ["<sep>"]},
        {"user_defined_symbols": ["\n", "\ufb01"], "byte_fallback": True},
    ],
)
def test_sentencepiece_ids_survive_loading_and_saving(tmp_path, model_type, options):
    path = train_sentencepiece(tmp_path, model_type=model_type, **options)
    original, tokenizer = sentencepiece.SentencePieceProcessor(model_file=path), load_tokenizer(path)
    tokenizer.save(tmp_path / "saved")
    saved = AutoTokenizer.from_pretrained(tmp_path / "saved")
    bos = [original.bos_id()] if original.bos_id() >= 0 else []
    for text in TEXTS:
        assert tokenizer.encode(text).ids == original.encode(text)
        assert saved.encode(text) == bos + original.encode(text)
    assert (tokenizer.vocab_size, tokenizer.eos_id) == (original.vocab_size(), saved.eos_token_id)
    assert tokenizer.decode(original.encode(SENTENCES[0])) == SENTENCES[0]


def test_chats_under_sentencepiece(tmp_path, load):
    train_sentencepiece(tmp_path, byte_fallback=True, normalization_rule_name="identity")
    tokenizer = load_tokenizer(str(tmp_path))
    (sample,) = load([{"messages": turns("a", "yes", "b", "no")}], tokenizer=tokenizer, chat_template="plain")
    assert targets(tokenizer, sample) == ["yes</s>", "no</s>"]
    assert sample.input_ids.tolist().count(tokenizer.bos_id) == 1


@pytest.mark.parametrize("model_type", ["gpt2", "llama", "qwen2", "qwen3"])
def test_saved_ids_hold_beside_any_model(tmp_path, model_type):
    tokenizer = first = load_tokenizer(train_sentencepiece(tmp_path, model_type="bpe", byte_fallback=True))
    for folder, kind in ((tmp_path / "first", model_type), (tmp_path / "again", "llama")):
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps({"model_type": kind}))
        tokenizer.save(folder)
        saved = AutoTokenizer.from_pretrained(folder)
        assert [saved.encode(t, add_special_tokens=False) for t in TEXTS] == [
            first.encode(t).ids for t in TEXTS
        ]
        tokenizer = load_tokenizer(str(folder))


def test_tokenizer_json_alone_and_in_its_folder(tmp_path, tokenizer):
    byte_level().save(str(tmp_path / "bare.json"))
    bare = load_tokenizer(str(tmp_path / "bare.json"))
    assert (bare.bos_id, bare.eos_id, bare.chat_template) == (0, 1, None)
    assert not has_tokenizer(tmp_path)
    tokenizer.save(tmp_path)
    assert has_tokenizer(tmp_path)
    assert load_tokenizer(str(tmp_path / "tokenizer.json")).chat_template == CHATML


def test_stored_truncation_and_padding_are_ignored(tmp_path):
    backend = type(byte_level()).from_str(byte_level().to_str())
    backend.enable_truncation(2)
    backend.enable_padding(length=50)
    backend.save(str(tmp_path / "a.json"))
    assert len(load_tokenizer(str(tmp_path / "a.json")).encode(SENTENCES[0])) == 4


def test_code_in_a_folder_is_never_run(tmp_path, tokenizer):
    tokenizer.save(tmp_path)
    (tmp_path / "mine.py").write_text("raise SystemExit('ran')")
    config = {"tokenizer_class": "Mine", "auto_map": {"AutoTokenizer": ["mine.Mine", None]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    with pytest.raises(UsageError, match="custom code"):
        load_tokenizer(str(tmp_path))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("", "holds no tokenizer"),
        ("nope", "does not exist"),
        ("a.model", "cannot load"),
        ("a.json", "cannot load"),
    ],
)
def test_what_is_no_tokenizer(tmp_path, name, message):
    for junk in ("a.model", "a.json"):
        (tmp_path / junk).write_text("junk")
    with pytest.raises(UsageError, match=rf"model\.path: .*{message}"):
        load_tokenizer(str(tmp_path / name), "model.path")


def test_the_demo(tmp_path, load):
    demo, again = write_demo(str(tmp_path / "a")), write_demo(str(tmp_path / "b"))
    assert [Path(path).read_bytes() for path in demo] == [Path(path).read_bytes() for path in again]
    train, held_out = (
        [json.loads(line)["text"] for line in Path(p).read_text().splitlines()] for p in demo[:2]
    )
    assert not set(train) & set(held_out)
    tokenizer = load_tokenizer(demo.tokenizer)
    dataset = load(Path(demo.eval), tokenizer=tokenizer)
    assert tokenizer.vocab_size == 4096
    assert [tokenizer.decode(sample.input_ids[1:-1]) for sample in dataset] == held_out
    lengths = sorted(map(len, train))
    assert lengths[-1] > 10 * lengths[len(lengths) // 2]
