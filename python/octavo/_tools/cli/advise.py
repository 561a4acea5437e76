"""`octavo advise`."""

from typing import Annotated

import torch
import typer

import octavo
from octavo._layers.recipe import RECIPES
from octavo._models.advise.advice import as_json
from octavo._models.checkpoint.config import MAX_SIZE
from octavo._models.checkpoint.errors import CheckpointError
from octavo._models.checkpoint.skeleton import build_skeleton
from octavo._models.convert.arguments import MAX_TOKENS
from octavo._tools.cli.terminal import RecipeOption, check_option, fail, print_json

_DEFAULT_TOKENS = 8192


def _check_range(name: str, value: int, most: int) -> None:
    if not 1 <= value <= most:
        fail("advise", f"{name} is {value}, but must be 1 to {most}")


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
    check_option("advise", "--recipe", recipe, RECIPES)
    if model and shape is None:
        tokens = _DEFAULT_TOKENS if tokens is None else tokens
        _check_range("--tokens", tokens, MAX_TOKENS)
        try:
            subject = build_skeleton(model)
        except CheckpointError as error:
            fail("advise", f"{model}: {error}")
    elif shape is not None and model is None:
        if tokens is not None:
            fail("advise", "--shape has the token count already; leave out --tokens")
        tokens, in_features, out_features = shape
        _check_range("TOKENS", tokens, MAX_TOKENS)
        _check_range("IN", in_features, MAX_SIZE)
        _check_range("OUT", out_features, MAX_SIZE)
        subject = torch.nn.Linear(in_features, out_features, bias=False, device="meta")
    else:
        fail(
            "advise", "give either a config.json, a folder or a hub name, or --shape TOKENS IN OUT"
        )
    advice = octavo.advise(subject, recipe, tokens=tokens)
    if json:
        print_json(as_json(advice))
    else:
        print(advice)
