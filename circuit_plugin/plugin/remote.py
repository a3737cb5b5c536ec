"""A model whose weights are on an NDIF server. The client holds its config, its tokenizer and its shapes."""

from __future__ import annotations

import copy
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, override

import xxhash
from nnsight import TransformersModel

from ..engine.nnsight_internals import name_without_hub
from ..errors import InputError
from ..models.loading import load_config, loading, refuse_adapter
from ..runner.ndif.client import Client
from ..runner.ndif.on_server import inspect_served
from .model import Model

if TYPE_CHECKING:
    from ..graph.provenance import ModelIdentity
    from ..models import Architecture
    from ..runner.ndif.server import Server


def weightless_wrapper(name: str, revision: str | None, tokenizer: Any) -> Any:
    """nnsight's model on the meta device, with the key by which servers know it."""
    load_config(name, revision)
    refuse_adapter(name, revision)
    if Path(name).is_dir():
        name_without_hub(name)
    with loading("model", name):
        model = TransformersModel(name, task="text-generation", revision=revision, tokenizer=copy.deepcopy(tokenizer))
        model.to_model_key()
    vars(model)["dispatch"] = _refuse_download  # Every way of running it here goes through this.
    return model


def _refuse_download(*_: object, **__: object) -> None:
    raise InputError("This would download a remote model's weights. Run it in model.trace, or load it without remote=.")


class RemoteModel(Model):
    def __init__(
        self, nnsight: Any, tokenizer: Any, architecture: Architecture, name: str, revision: str | None, server: Server
    ) -> None:
        super().__init__(nnsight, tokenizer, architecture, name, revision)
        self.client = Client(nnsight, server, self.layout)

    @property
    @override
    def remote(self) -> bool:
        return True

    @property
    @override
    def gradients(self) -> bool:
        return self.client.facts["gradients"]

    @property
    @override
    def itemsize(self) -> int:
        return 2 if "16" in self.client.facts["dtype"] else 4

    @override
    def self_check(self, tokens: list[int]) -> str | None:
        self.client.facts = self.client.ask(inspect_served, lambda: (self.layout, tokens))
        return self.client.facts["fault"]

    @override
    def host(self, weights: str) -> Client:
        return self.client

    @override
    def identity(self) -> ModelIdentity:
        facts = self.client.facts
        weights = xxhash.xxh3_128_hexdigest(repr((self.name, self.revision, facts["weights"])).encode())
        return self._identity(facts["dtype"], weights) | {"remote": True}

    def __reduce__(self) -> Any:
        """Named in a trace, it travels as nnsight's own model: without the client, and without its key."""
        return itemgetter(0), ([self.nnsight],)

    @override
    def trace(self, *inputs: Any, **options: Any) -> Any:
        return self.nnsight.trace(*inputs, **self._there(options))

    def session(self, **options: Any) -> Any:
        return self.nnsight.session(**self._there(options))

    def generate(self, *inputs: Any, **options: Any) -> Any:
        raise self._local_only()

    @override
    def engine(self, weights: str | None = None) -> NoReturn:
        raise self._local_only()

    node = receiver = baseline = apply_circuit = knock_out = generate  # type: ignore[assignment]

    def _there(self, options: dict[str, Any]) -> dict[str, Any]:
        ours = options.get("remote", True) is True and "backend" not in options
        return {**options, "backend": self.client.backend()} if ours else options

    def _local_only(self) -> InputError:
        return InputError(
            f"{self.name} is remote, and this needs its weights here. Remotely, use discover, evaluate, check, "
            "record_activations, or nnsight's own modules in model.trace."
        )
