"""An optimizer whose state takes two bytes a parameter."""

from octavo.optim._adamw import AdamW

__all__ = ["AdamW"]
