"""How a golden is described: a reference function, the sizes to call it at, and its inputs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

FOLDER = Path(__file__).resolve().parent

# Takes the graph's inputs by name, and gives its outputs in order.
Reference = Callable[..., Tensor | tuple[Tensor, ...]]
# The size of each symbol in one call. `...` is a tuple, under the name `leading`.
Sizes = Mapping[str, int | tuple[int, ...]]
# Turns an input's random values into the ones that the golden needs.
Shaping = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Recipe:
    reference: Reference
    cases: tuple[Sizes, ...]
    weights: tuple[str, ...]
    shapings: Mapping[str, Shaping]
    exact: bool
    tolerance: float | None
    packages: list[str]
    wrt: list[str]
    folder: Path


RECIPES: dict[str, Recipe] = {}


def golden(
    *cases: Sizes,
    weights: tuple[str, ...] = (),
    exact: bool = False,
    tolerance: float | None = None,
    packages: str = "",
    wrt: str = "",
    folder: Path = FOLDER,
    **shapings: Shaping,
) -> Callable[[Reference], Reference]:
    """Make a function the reference of the graph of its name.

    The inputs in `weights` are constants. With `exact`, floats too must be equal. If `wrt`
    names inputs, the golden is that of the graph with their gradients. `packages` names what
    the reference uses besides PyTorch and NumPy.
    """

    def register(reference: Reference) -> Reference:
        recipe = Recipe(
            reference,
            cases,
            weights,
            shapings,
            exact,
            tolerance,
            packages.split(),
            wrt.split(),
            folder,
        )
        RECIPES[reference.__name__] = recipe
        return reference

    return register
