"""verl loads every critic with flash-attn, which takes a GPU and a long build. This gives it SDPA."""

from transformers import AutoModelForTokenClassification as Classifier

load = Classifier.from_pretrained
Classifier.from_pretrained = lambda *args, **options: load(*args, **options | {"attn_implementation": "sdpa"})
