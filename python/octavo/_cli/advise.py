"""`octavo advise`."""

from typing import Annotated

import torch
import typer

import octavo
from octavo._advise.advice import as_json
from octavo._checkpoint.config import MOST_SIZE
from octavo._checkpoint.errors import CheckpointError
from octavo._checkpoint.skeleton import build_skeleton
from octavo._cli.recipe import RecipeOption, check_recipe_option
from octavo._cli.terminal import fail, print_json
from octavo._convert.arguments import MOST_TOKENS

_DEFAULT_TOKENS = 8192


def _check_range(name: str, value: int, most: int) -> None:
    if not 1 <= value <= most:
        fail("advise", f"{name} is {value}, but must be 1 to {most}")


def _one_layer(in_features: int, out_features: int) -> torch.nn.Module:
    _check_range("IN", in_features, MOST_SIZE)
    _check_range("OUT", out_features, MOST_SIZE)
    return torch.nn.Linear(in_features, out_features, bias=False, device="meta")


def _whole_model(source: str) -> torch.nn.Module:
    try:
        return build_skeleton(source)
    except CheckpointError as error:
        fail("advise", f"{source}: {error}")


def advise(
    model: Annotated[
        str | None,
        typer.Argument(
            metavar="[MODEL]", help="A transformers config.json, its folder, or a name on the hub."
        ),
    ] = None,
    shape: Annotated[
        tuple[int, int, int] | None,
        typer.Option(metavar="TOKENS IN OUT", help="One linear layer, in place of a model."),
    ] = None,
    tokens: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            help=f"Batch times sequence length, in one GPU's pass; {_DEFAULT_TOKENS} by default.",
        ),
    ] = None,
    recipe: RecipeOption = "rowwise",
    json: Annotated[bool, typer.Option("--json", help="Print the advice as JSON.")] = False,
) -> None:
    """Predict what FP8 would gain for a model or a layer. Needs no GPU and no weights."""
    check_recipe_option("advise", recipe)
    if model and shape is None:
        tokens = _DEFAULT_TOKENS if tokens is None else tokens
        _check_range("--tokens", tokens, MOST_TOKENS)
        subject = _whole_model(model)
    elif shape is not None and model is None:
        if tokens is not None:
            fail("advise", "--shape has the token count already; leave out --tokens")
        tokens = shape[0]
        _check_range("TOKENS", tokens, MOST_TOKENS)
        subject = _one_layer(*shape[1:])
    else:
        fail(
            "advise", "give either a config.json, a folder or a hub name, or --shape TOKENS IN OUT"
        )
    advice = octavo.advise(subject, recipe, tokens=tokens)
    if json:
        print_json(as_json(advice))
    else:
        print(advice)
