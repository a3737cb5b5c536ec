"""A model as the runner needs it: its graph and layout, its identity, and a host for work on it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
import xxhash

from ..engine.network import Network
from ..engine.nnsight_internals import has_edits, module_of
from ..engine.selfcheck import fault_of
from ..engine.torch_internals import hooks_of
from ..errors import InputError
from ..models.digest import weights_digest
from ..models.loading import tokenizer_digest
from .local import LocalHost
from .turns import TurnTakingTracer, turn

if TYPE_CHECKING:
    from ..graph.provenance import ModelIdentity
    from ..models import Architecture


class RunnableModel:
    """Whatever is not defined here, such as `trace` and the modules, is nnsight's."""

    def __init__(
        self, nnsight: Any, tokenizer: Any, architecture: Architecture, name: str, revision: str | None
    ) -> None:
        self.nnsight, self.tokenizer, self.architecture = nnsight, tokenizer, architecture
        self.name, self.revision = name, revision
        self.module = module_of(nnsight)
        self.graph = architecture.graph(self.module.config)
        self.layout = architecture.layout(self.module.config)
        self._packed: dict[str, dict[Any, Any]] = {}
        self._checked_structure = self._structure()

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "nnsight"), name)

    def __repr__(self) -> str:
        return f"Model({self.name!r}, {self.graph}, {len(self.graph):,} edges)"

    def trace(self, *inputs: Any, **options: Any) -> Any:
        """nnsight's own, which here waits while another thread uses the model."""
        return self.nnsight.trace(*inputs, **{"tracer_cls": TurnTakingTracer, **options})

    @property
    def remote(self) -> bool:
        return False

    @property
    def gradients(self) -> bool:
        """False on a server's sandboxed path, where only forward passes work."""
        return True

    @property
    def itemsize(self) -> int:
        """The bytes of one weight."""
        return self.module.dtype.itemsize

    def self_check(self, tokens: list[int]) -> str | None:
        """What is wrong with the engine's view of this model, or None."""
        return fault_of(self.engine(weights_digest(self.module)), tokens)

    def host(self, weights: str) -> Any:
        """Where work on this model runs, given the digest of its `weights`."""
        return LocalHost(self.engine(weights))

    @contextmanager
    def engine(self, weights: str | None = None) -> Iterator[Network]:
        """The engine's hold on this model, to be used in a `with` block.

        Given the current digest of the `weights`, it may use the packed copies that were made from them.
        """
        with turn(self.module):
            if self._structure() != self._checked_structure or has_edits(self.nnsight):
                raise InputError(
                    f"The modules, hooks or edits of {self.name} have changed since its self-check. "
                    "Pass it to `load` again."
                )
            if weights is not None and weights not in self._packed:
                self._packed = {weights: {}}
            with Network(self.nnsight, self.layout, self._packed[weights] if weights else None) as net:
                yield net

    def identity(self) -> ModelIdentity:
        """What a result records about the model. The weights are hashed afresh: they may have been trained."""
        digest = weights_digest(self.module)
        if any(hooks for _, hooks in self._structure()):
            digest = xxhash.xxh3_128_hexdigest(digest.encode() + self._sample_output())
        return self._identity(str(self.module.dtype).removeprefix("torch."), digest)

    def _sample_output(self) -> bytes:
        """What a hook does, such as steering, is in no weight."""
        ids = torch.linspace(0, self.module.config.get_text_config().vocab_size - 1, 10).long()[None, 1:-1]
        with self.engine() as net:
            logits = net.trace(ids, lambda: net.model.output.logits, unembed=True)
        return logits.float().cpu().numpy().tobytes()

    def _identity(self, dtype: str, weights: str) -> ModelIdentity:
        return {
            "name": self.name,
            "revision": self.revision,
            "type": self.module.config.model_type,
            "d_model": self.module.config.get_text_config().hidden_size,
            "dtype": dtype,
            "weights": weights,
            "tokenizer": self._tokenizer_digest,
        }

    @cached_property
    def _tokenizer_digest(self) -> str:
        return tokenizer_digest(self.tokenizer)

    def _structure(self) -> list[Any]:
        def own(hooks: dict[int, Any]) -> list[int]:
            # transformers adds inert hooks of its own the first time that attentions are asked for.
            return [key for key, hook in hooks.items() if not str(hook.__module__).startswith("transformers.")]

        return [(id(m), own(hooks_of(m))) for m in self.module.modules()]
