"""Functions of tensors: attention on a layout, the chunked head, and the fused operations."""
