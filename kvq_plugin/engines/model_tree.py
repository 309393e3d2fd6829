"""Where each module lies in an engine's model, and what its surroundings say about it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch.nn import Module


@dataclass(frozen=True)
class Place:
    name: str
    ancestors: tuple[Module, ...] = ()  # from the model down

    @property
    def owner(self) -> Any:
        """For an attention layer, the module that holds its projections and its RoPE."""
        return self.ancestors[-1] if self.ancestors else None

    @property
    def ancestor_classes(self) -> set[str]:
        classes = (base for module in self.ancestors for base in type(module).__mro__)
        return {f"{one.__module__}.{one.__qualname__}" for one in classes}

    @property
    def total_kv_heads(self) -> int | None:
        """Of this layer, over all ranks. A model's layers can differ in it."""
        holders = (self.owner, getattr(self.owner, "qkv_proj", None))
        counts = (getattr(holder, "total_num_kv_heads", None) for holder in holders)
        return next(filter(None, counts), None)


def places_in(model: Module, *, registry: object = None) -> dict[Module, Place]:
    """Unlike `named_modules`, this also looks into plain dicts and lists.

    Transformers backends keep their attention layers in one. `registry` is a container to pass
    over, because it lists other models' layers too.
    """
    places: dict[Module, Place] = {}

    def visit(module: Module, place: Place) -> None:
        places[module] = place
        for key, child in module.named_children():
            if child not in places:
                visit(child, _inside(module, place, key))

    visit(model, Place(""))
    # Afterwards, so that a registered module keeps its place when a list refers to it too.
    for module, place in list(places.items()):
        for key, child in _unregistered_children(module, registry):
            if child not in places:
                visit(child, _inside(module, place, key))
    return places


def _inside(module: Module, place: Place, key: str) -> Place:
    return Place(f"{place.name}.{key}".lstrip("."), (*place.ancestors, module))


def _unregistered_children(module: Module, registry: object) -> Iterator[tuple[str, Module]]:
    for name, held in vars(module).items():
        if isinstance(held, dict | list | tuple) and name != "_modules" and held is not registry:
            for key, child in held.items() if isinstance(held, Mapping) else enumerate(held):
                if isinstance(child, Module):
                    yield f"{name}.{key}", child
