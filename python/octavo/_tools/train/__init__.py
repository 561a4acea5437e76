"""Trains one language model in bf16 and in FP8, for `octavo train`."""
