"""transformers' checkpoints: their configs, their tensors, and the FP8 kinds among them."""
