"""How a setting is declared, and the commands that may take it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

T = TypeVar("T")

# The commands that take settings. The first four also name the services that they run.
GATEWAY = "gateway"
TOKENIZER = "tokenizer"
ENCODER = "encoder"
DECODER = "decoder"
SERVE = "serve"

COMPUTE_STAGES = (ENCODER, DECODER)
STAGES = (TOKENIZER, *COMPUTE_STAGES)
ALL_COMMANDS = (GATEWAY, *STAGES, SERVE)
PUBLIC_API_COMMANDS = (GATEWAY, TOKENIZER, SERVE)
"""The commands whose processes take requests from clients."""


@dataclass(frozen=True)
class Declaration:
    """What the command line and the config file need to know about one field of `Settings`."""

    help: str
    parse: Callable[[str], Any]
    """Converts text to the value (to one element, for a tuple field), or raises ValueError."""
    metavar: str
    """The placeholder for the value in `--help`. A boolean flag has none."""
    commands: tuple[str, ...]
    """The commands that accept the flag."""
    per_model: bool
    """Whether the config file of `triptych serve` may give each model its own value."""


def setting(
    *, default: T, parse: Callable[[str], Any], metavar: str = "", commands: tuple[str, ...], help: str
) -> T:
    """Declares a field of `Settings` that has one value for the whole server."""
    declaration = Declaration(help=help, parse=parse, metavar=metavar, commands=commands, per_model=False)
    return field(default_factory=lambda: default, metadata={"declaration": declaration})


def model_setting(
    *, default: T, parse: Callable[[str], Any], metavar: str = "", stages: tuple[str, ...], help: str
) -> T:
    """Declares a per-model field of `Settings`, which `triptych serve` accepts and passes on to `stages`."""
    commands = (*stages, SERVE)
    declaration = Declaration(help=help, parse=parse, metavar=metavar, commands=commands, per_model=True)
    return field(default_factory=lambda: default, metadata={"declaration": declaration})


def flag(name: str) -> str:
    """Returns a setting's flag: `max_num_seqs` gives `--max-num-seqs`."""
    return "--" + name.replace("_", "-")
