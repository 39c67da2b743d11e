import functools
import itertools

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors, trainers

from odc.data import IGNORE, Tokenizer

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SENTENCES = ["The capital is Paris", "The capital is Rome", "Hello there, user and assistant\n\n", "yes no"]


@functools.cache
def byte_level(bos=False, merges=True):
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=["<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|call|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(SENTENCES if merges else [], trainer)
    backend.post_processor = (
        processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
        if bos
        else processors.ByteLevel(trim_offsets=True)
    )
    return backend


def tokenizer_of(backend, template=CHATML):
    tokenizer = Tokenizer(backend, {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"})
    tokenizer.chat_template = template
    return tokenizer


def turns(*contents):
    """Alternating user and assistant messages."""
    return [{"role": r, "content": c} for r, c in zip(itertools.cycle(["user", "assistant"]), contents)]


def targets(tokenizer, sample):
    """The text of each run of trained tokens."""
    runs = itertools.groupby(sample.labels, lambda label: label != IGNORE)
    return [tokenizer.decode(run) for trained, run in runs if trained]
