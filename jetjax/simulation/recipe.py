"""Recipes: TOML files that specify Pythia's settings and the jet selection."""

from pathlib import Path

import msgspec

from jetjax._runtime.files import PathLike, read_toml
from jetjax.errors import InputError
from jetjax.simulation.selection import Selection

_BUILTIN_DIRECTORY = Path(__file__).parent / "recipes"


class Recipe(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The specification of a simulated sample.

    Attributes:
        pythia: lines of Pythia settings, as in a `.cmnd` file.
        jets: the jet definition and cuts.
        label: the class name of the jets.
    """

    pythia: tuple[str, ...]
    jets: Selection
    label: str | None = None
    description: str = ""


def list_recipes() -> list[str]:
    """Return the names of the built-in recipes."""
    return sorted(path.stem for path in _BUILTIN_DIRECTORY.glob("*.toml"))


def load_recipe(recipe: PathLike) -> Recipe:
    """Load a built-in recipe by name, or a custom one by path."""
    if recipe in list_recipes():
        return read_toml(_BUILTIN_DIRECTORY / f"{recipe}.toml", Recipe)
    if not Path(recipe).is_file():
        raise InputError(
            f"{recipe}: no such recipe; pass a TOML file or one of {', '.join(list_recipes())}"
        )
    custom = read_toml(Path(recipe), Recipe)
    # Normalize whitespace: Pythia stops parsing at a no-break space, as pasted from a web page.
    settings = tuple(" ".join(line.split()) for line in custom.pythia)
    return msgspec.structs.replace(custom, pythia=settings)
