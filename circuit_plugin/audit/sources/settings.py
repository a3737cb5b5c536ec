"""The keys of an audit file. docs/audits.md describes them."""

import os
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from ...errors import InputError, choose
from ...methods.catalogue import DEFAULT_METHOD

type Several[T] = Annotated[list[T], BeforeValidator(lambda x: x if isinstance(x, list) else [x]), Field(min_length=1)]
type Share = Annotated[float, Field(ge=0, le=1)]


class _Table(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, keys: Any) -> Any:
        for key in keys if isinstance(keys, dict) else ():
            if key not in cls.model_fields and key in Settings.model_fields:
                raise InputError(f"`{key}` belongs to no table. Move it above the first heading in brackets.")
            choose("key", key, cls.model_fields)
        return keys


class Checks(_Table):
    baseline: str | None = None
    min_behaviour: Share = 0.7
    max_faithfulness_loss: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0.2
    max_change: Share | None = None
    resamples: Annotated[int, Field(ge=1, le=100)] = 2
    webhook: str | None = None


class Celery(_Table):
    broker: str
    backend: str | None = None


type Count = Annotated[int, Field(ge=1)]


class Saes(_Table):
    source: str | None = None
    layers: list[Annotated[int, Field(ge=0)]] | None = None
    ids: list[str] | None = None
    check: bool = True
    texts: str | None = None
    kinds: Several[str] = ["a", "m", "r"]
    features: Count = 1024
    k: Count = 16
    steps: Count = 1500
    sampled_tokens: Annotated[int, Field(ge=0)] | None = None


class FeatureCircuit(_Table):
    nodes: Count = 200
    threshold: Annotated[float, Field(gt=0)] | None = None
    method: Literal["ig", "attribution"] = "ig"
    positions: Literal["token", "span", "span[-1]"] | None = None
    pairs: Count = 100
    texts: str | None = None
    annotations: str | None = None


class Shift(_Table):
    train: str
    test: str
    balanced: str | None = None
    columns: dict[str, str] | None = None
    probe: str | None = None
    site: str | None = None
    pooling: Literal["mean", "last"] = "mean"
    count: Count = 100
    annotations: str | None = None
    automatic: Count | None = None
    retrain: bool = True

    @model_validator(mode="after")
    def _has_spurious_labels(self) -> Shift:
        if self.automatic and not self.balanced:
            raise InputError("`automatic` chooses from spurious labels. Give `balanced` too.")
        return self


class Behaviours(_Table):
    texts: str
    clusters: Count = 10
    by: Literal["attributions", "activations"] = "attributions"
    nodes: Count = 50
    predictions: Count = 2000


class Settings(_Table):
    output: str = "runs"
    checkpoints: Several[Annotated[str, Field(min_length=1)]]
    spacing: Annotated[float, Field(ge=1)] = 1
    tokenizer: str | None = None
    device: str | None = None
    dtype: str | None = None
    tasks: Several[str | dict[str, Any]]
    methods: Several[str | dict[str, Any]] = [DEFAULT_METHOD]
    edges: Annotated[int, Field(ge=1)] | None = None
    seed: Annotated[int, Field(ge=0)] = 0
    split_by: str | None = None
    remote: bool = False
    activations: bool | None = None
    cache_gigabytes: Annotated[float, Field(gt=0)] = 50
    reports: bool = True
    watch: bool = True
    schedule: str | None = None
    timezone: str = "UTC"
    models_at_once: Annotated[int, Field(ge=1, le=1000)] = 1
    checks: Checks = Field(default_factory=Checks)
    celery: Celery | None = None
    saes: Saes = Field(default_factory=Saes)
    feature_circuit: FeatureCircuit | None = None
    shift: Shift | None = None
    behaviours: Behaviours | None = None

    @property
    def records(self) -> bool:
        """Whether activations are cached. From a server they are fetched only when asked for."""
        return not self.remote if self.activations is None else self.activations

    @classmethod
    def read(cls, path: Path) -> Settings:
        try:
            return cls.model_validate(tomllib.loads(path.read_text(encoding="utf-8-sig")))
        except ValidationError as error:
            fault = error.errors()[0]
            place = ".".join(part for part in fault["loc"] if isinstance(part, str) and part != "str")
            reason = fault.get("ctx", {}).get("error") or f"{fault['msg']}. Correct that key."
            raise InputError(f"In {path}{f', `{place}`' * bool(place)}: {reason}") from error
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot read {path} as TOML in UTF-8: {error}") from error


def secret(key: str, text: str) -> str:
    """An address that may hold a password, and so may be given as $VARIABLE. Messages never repeat it."""
    if not (variable := re.fullmatch(r"\$\{?(\w+)\}?", text)):
        return text
    if not os.environ.get(variable[1]):
        raise InputError(f"`{key}` is the environment variable {variable[1]}, which is not set. Set it.")
    return os.environ[variable[1]]
