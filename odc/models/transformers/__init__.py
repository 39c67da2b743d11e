"""The family `transformers`. Importing its modules imports transformers, so that happens only on use."""
