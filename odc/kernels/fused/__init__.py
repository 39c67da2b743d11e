"""What `train.kernels=fused` runs in place of `gpt`'s plain operations. docs/kernels.md describes it."""
