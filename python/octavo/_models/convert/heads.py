"""Finds a model's output heads, whose rounding errors no later layer averages out."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator

import torch
from torch.nn import Module

from octavo._models.convert import classes

_EMBEDDINGS = (torch.nn.Embedding, torch.nn.EmbeddingBag)
_FEATURE_EXTRACTORS = (torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d, torch.nn.RNNBase)
_POSITION_NAME = re.compile(r"wpe|(^|_)(pos|rel|distance)")
_ATTENTION_CLASS = re.compile(r"Attention|Attn")
_HEAD_NAME = re.compile(r"(.*_)?(head|score|classifier)")


def _linear_layers(part: Module) -> list[Module]:
    """In the order of their registration, without those of LoRA's adapters."""
    return [
        module
        for name, module in part.named_modules()
        if classes.plain_base(module) is not None and "lora_" not in name
    ]


def _out_features(layer: Module) -> int:
    return classes.features(layer)[1]


def _is_pretrained(module: Module) -> bool:
    return hasattr(type(module), "base_model_prefix")


def _is_attention(module: Module) -> bool:
    return _ATTENTION_CLASS.search(type(module).__name__) is not None


def _declared(parent: Module) -> Iterator[object]:
    """The parts that `parent` calls its head, or has put on top of a transformers backbone."""
    yield classes.child_named(parent, "lm_head")
    if callable(find_head := getattr(parent, "get_output_embeddings", None)):
        yield find_head()
    if not _is_pretrained(parent):
        return
    children = list(parent.children())
    base = parent._modules.get(str(parent.base_model_prefix))
    if base is None:
        # What precedes the last backbone may be a projector that feeds it.
        ends = [i + 1 for i, child in enumerate(children) if _is_pretrained(child)]
        children = children[ends[-1] :] if ends else []
    for child in children:
        is_backbone = any(_is_pretrained(each) or _is_attention(each) for each in child.modules())
        if child is not base and not is_backbone:
            yield child


class _Structure:
    """A model's token embeddings, its repeated blocks, and the widths that its layers read."""

    def __init__(self, model: Module) -> None:
        self.embeddings = {
            module
            for name, module in model.named_modules()
            if isinstance(module, _EMBEDDINGS)
            and not _POSITION_NAME.search(name.rpartition(".")[2])
        }
        self.vocabularies = {embedding.num_embeddings for embedding in self.embeddings}
        self.blocks: set[Module] = set()
        self.outside_blocks: dict[Module, None] = {}
        self._visit(model)
        outside = [each for each in self.outside_blocks if classes.plain_base(each) is not None]
        # A model may predict what it was given, so its input layer's width doesn't count.
        stem = _linear_layers(model)[:1] if self.blocks else []
        readers = {*outside} - {*stem} | {_linear_layers(block)[0] for block in self.blocks}
        self.read_widths = {classes.features(layer)[0] for layer in readers}
        self.read_widths |= {embedding.embedding_dim for embedding in self.embeddings}

    def _visit(self, parent: Module) -> None:
        self.outside_blocks[parent] = None
        kinds = Counter(type(child).__name__ for child in parent.children())
        for name, child in parent.named_children():
            is_repeated = name.isdigit() and (
                not isinstance(parent, torch.nn.Sequential)
                or (kinds[type(child).__name__] > 1 and type(child) is not torch.nn.Sequential)
            )
            if is_repeated and len(_linear_layers(child)) > 1 and not self._has_tokens(child):
                self.blocks.add(child)
            elif child not in self.outside_blocks:
                self._visit(child)

    def _has_tokens(self, part: Module) -> bool:
        return any(module in self.embeddings for module in part.modules())

    def _is_backbone(self, part: Module) -> bool:
        return any(module in self.blocks or module in self.embeddings for module in part.modules())

    def _extracts_features(self, part: Module) -> bool:
        return self._is_backbone(part) or any(
            isinstance(module, _FEATURE_EXTRACTORS) or _is_attention(module)
            for module in part.modules()
        )

    def _unread(self, layers: Iterable[Module]) -> list[Module]:
        return [layer for layer in layers if _out_features(layer) not in self.read_widths]

    def _trailing(self, parent: Module) -> Iterator[Module]:
        """The last layers of `parent`, if they follow its backbone and nothing reads them."""
        children = list(parent.children())
        first = next((i for i, each in enumerate(children) if self._extracts_features(each)), None)
        for child in () if first is None else reversed(children[first + 1 :]):
            layers = _linear_layers(child)
            if not layers:
                continue
            if self._is_backbone(child):
                return
            # A vocabulary may be as wide as a hidden layer. transformers declares such a head.
            is_vocabulary = len(layers) == 1 and _out_features(layers[0]) in self.vocabularies
            if is_vocabulary and not _is_pretrained(parent):
                yield layers[0]
                return
            if not self._unread(layers[-1:]):
                return
            yield from self._unread(layers)

    def heads(self) -> Iterator[Module]:
        for parent in self.outside_blocks:
            yield from self._trailing(parent)
            has_tokens = self._has_tokens(parent)
            for name, child in parent.named_children():
                layers = _linear_layers(child)
                if _HEAD_NAME.fullmatch(name) and not any(map(_is_attention, child.modules())):
                    # Only the end is the head: VGG's classifier is mostly an MLP.
                    yield from self._unread(layers) or layers[-1:]
                elif has_tokens and len(layers) == 1:
                    unread = self._unread(layers)
                    yield from (each for each in unread if _out_features(each) in self.vocabularies)


def _tied(model: Module) -> Iterator[Module]:
    tables = {
        id(weight)
        for module in model.modules()
        if isinstance(module, _EMBEDDINGS)
        for weight in module.parameters()
    }
    return (each for each in _linear_layers(model) if id(each._parameters.get("weight")) in tables)


def find(model: Module) -> set[Module]:
    """Every module that is a head, or inside one. No weight's values or shape are read."""
    parts = [part for parent in model.modules() for part in _declared(parent)]
    parts += [*_tied(model), *_Structure(model).heads()]
    return {module for part in parts if isinstance(part, Module) for module in part.modules()}
