"""The one walk through the model's layers.

Recording, patching, attribution, features, the self-check and a user's own trace all take it. Each is a subclass that
overrides the steps in which it differs from a plain forward pass.

The *stream* is what a sublayer reads and adds to. Here that is the residual stream. A walk that keeps the senders
apart lets it be their number instead, or nothing.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, override

from .rules import PLAIN, halved

if TYPE_CHECKING:
    from collections.abc import Iterable

    from .batch import Batch
    from .layer import Layer
    from .network import Network
    from .rules import Rules


class Walk:
    batch: Batch
    """Needed only where attention is run."""
    rules: Rules = PLAIN

    def through(self, layers: Iterable[Layer], stream: Any) -> Any:
        """The stream after these layers."""
        for layer in layers:
            heads = self.heads(layer, self.qkv(layer, stream))
            attended = self.add_heads(layer, stream, heads)
            mlp = self.mlp(layer, stream if layer.parallel else attended)
            stream = self.add_mlp(layer, attended, mlp)
        return stream

    def qkv(self, layer: Layer, stream: Any) -> Any:
        return layer.project(stream, self.rules)

    def heads(self, layer: Layer, qkv: Any) -> Any:
        return layer.rescale(self.attend(layer, qkv), self.rules)

    def attend(self, layer: Layer, qkv: Any) -> Any:
        heads = layer.attend(self.batch, qkv, self.rows(layer))
        return halved(heads) if self.rules["soften_attention"] else heads

    def add_heads(self, layer: Layer, stream: Any, heads: Any) -> Any:
        return layer.summable(stream[: len(heads)]) + layer.added_by_heads(heads)

    def mlp(self, layer: Layer, stream: Any) -> Any:
        return layer.added(layer.mlp, layer.mlp_output(stream, self.rules), self.rules)

    def add_mlp(self, layer: Layer, stream: Any, mlp: Any) -> Any:
        return stream + mlp

    def rows(self, layer: Layer) -> int:
        """How many of the batch's first rows need this layer's heads."""
        return self.batch.n_rows


class LiveWalk(Walk):
    """A walk over a batch's live rows, whose last layer needs only the answer rows."""

    net: Network

    @override
    def rows(self, layer: Layer) -> int:
        return self.batch.n_answers if layer is self.net.layers[-1] else self.batch.n_live
