"""The one exception for mistakes in what the user gave, and the checks that most often raise it."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches
from importlib.util import find_spec
from numbers import Integral, Real


class InputError(ValueError):
    """Something that the user gave cannot be used. The message names the value and the remedy."""


class NotFiniteError(InputError):
    """A pair gave an infinite value or a NaN."""


class NewerFormatError(InputError):
    """A stored file comes from a later release. It must not be taken for a damaged one, and replaced."""


class UnfitCacheError(InputError):
    """An activation cache is damaged, or is not of these weights and prompts. Recording it again mends it."""


class WriteError(InputError, OSError):
    """A result could not be stored: the disk is full, say, or the folder may not be written to."""


def listing(items: Iterable[object], most: int = 12) -> str:
    """Join items with commas, cutting a long list short."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def counted(count: int, noun: str) -> str:
    """As in "1 edge" and "1,200 edges"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def choose(kind: str, value: object, choices: Collection[str]) -> str:
    """Return `value` if it is one of `choices`; otherwise name the nearest one."""
    if isinstance(value, str) and value in choices:
        return value
    nearest = get_close_matches(str(value), list(choices), n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    raise InputError(f"Unknown {kind} {value!r}.{hint} Choose from: {listing(choices, 24) or 'none'}.")


def flag(name: str, value: object) -> bool:
    """Return `value` if it is true or false. The text "false" would otherwise count as true."""
    if not isinstance(value, bool):
        raise InputError(f"{name} is {value!r}. Give true or false.")
    return value


def share(name: str, value: object) -> float:
    """Return `value` if it is above 0 and at most 1."""
    if not isinstance(value, int | float) or not 0 < value <= 1:
        raise InputError(f"{name} is {value!r}. Give a share above 0 and at most 1, such as 0.85.")
    return value


def positive(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < float("inf"):
        raise InputError(f"{name} is {value!r}. Give a number above zero.")
    return float(value)


def whole_number(name: str, value: object, least: int = 1) -> int:
    """Return `value` if it is a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} is {value!r}. Give a whole number of at least {least}.")
    return int(value)


def need_extra(extra: str, module: str, purpose: str) -> None:
    """Refuse, with the pip command, if an optional library is not installed."""
    if find_spec(module) is None:
        library = module.replace("_", "-")
        raise InputError(f'{purpose} needs {library}. In this project\'s folder, run: pip install ".[{extra}]"')
