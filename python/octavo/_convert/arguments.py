"""Checks of the arguments that `convert`, `revert` and `advise` share."""

import operator
from typing import SupportsIndex, TypeVar

import torch

Model = TypeVar("Model", bound=torch.nn.Module)

MOST_TOKENS = 2**31 - 1024


def check_model(operation: str, model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        kind = type(model).__name__
        raise TypeError(f"octavo.{operation}: model is a {kind}, but must be a torch.nn.Module")


def check_filter(operation: str, filter: object) -> None:
    if filter is not None and not callable(filter):
        kind = type(filter).__name__
        raise TypeError(
            f"octavo.{operation}: filter is a {kind}, but must be a function(module, name)"
        )


def token_count(operation: str, tokens: object) -> int:
    if not isinstance(tokens, SupportsIndex) or isinstance(tokens, bool):
        raise TypeError(f"octavo.{operation}: tokens is {tokens!r}, but must be an integer")
    count = operator.index(tokens)
    if not 1 <= count <= MOST_TOKENS:
        raise ValueError(f"octavo.{operation}: tokens is {count}, but must be 1 to {MOST_TOKENS}")
    return count
