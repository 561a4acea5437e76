"""Whole models: finding their blocks, converting and freezing them, and their checkpoints."""
