"""The family `gpt`: one decoder for GPT-2, Llama, Qwen2 and Qwen3."""
