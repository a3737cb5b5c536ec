"""Try ablating one more edge of a patched run, recomputing only what that edge can reach.

The current run is the reference of a second patched run, whose only source of change is the edge under
test. Nodes that the change does not reach keep their outputs, and are not computed.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from ..graph.liveness import only
from .choice import index_for
from .patch import patch
from .plan import circuit_mask
from .record import Run

if TYPE_CHECKING:
    from jaxtyping import Float

    from ..graph.liveness import Edges
    from .batch import Batch
    from .network import Network
    from .patch import Change
    from .plan import Mask


def downstream(net: Network, kept: Edges, n_spans: int, receivers: np.ndarray) -> Mask:
    """The kept edges that follow some receivers, with the input's edges marking those receivers."""
    spans, marked = np.repeat(np.arange(n_spans), len(receivers)), np.tile(receivers, n_spans)
    later = only(kept, (kept[1] >= net.graph.n_read[receivers].min()))
    edges = np.append(later[0], spans), np.append(later[1], 0 * marked), np.append(later[2], marked)
    return circuit_mask(net, edges, n_spans, real=True)


class Incremental:
    """The run of one batch with the edges of `kept` on. Use it without gradients."""

    def __init__(self, net: Network, batch: Batch, ablated: Run, kept: Mask) -> None:
        self.net, self.batch, self.ablated = net, batch, ablated
        self.spans = torch.tensor(batch.spans, device=net.device)[:, None]
        self.current = Run(ablated.embedded, real=True)
        for kind in ("heads", "mlps", "qkv", "inputs"):
            setattr(self.current, kind, list(getattr(ablated, kind)))
        self.input_change = net.trace(batch.clean, lambda: batch.gather(net.take_input(), batch.n_live))
        self.input_change -= ablated.embedded[: batch.n_live].to(net.device)
        changes: list[Change] = []
        patch(net, batch, ablated, kept, changes=changes)
        self.accept(changes)

    @property
    def residual(self) -> Float[Tensor, "answer d_model"]:
        return self.current.inputs[-1]

    def without(
        self, senders: list[int], span: int | None, after: Mask
    ) -> tuple[Float[Tensor, "answer d_model"], list[Change]]:
        """The final residual if these senders' edges to the marked receivers were ablated, and what changed."""
        source = torch.zeros_like(self.input_change)
        for sender in senders:
            delta = self._delta(sender)
            source[: len(delta), : delta.shape[1]] -= delta.to(source)
        if span is not None:
            source *= self.spans == span
        changes: list[Change] = []
        residual = patch(self.net, self.batch, self.current, after, source, changes)
        return residual, changes

    def accept(self, changes: list[Change]) -> None:
        for kind, index, columns, value in changes:
            values = getattr(self.current, kind)
            if values[index] is getattr(self.ablated, kind)[index]:
                values[index] = values[index].clone()
            chosen = slice(None) if columns is None else index_for(values[index], columns)
            values[index][: len(value), chosen] = value.to(values[index].device)

    def _delta(self, sender: int) -> Float[Tensor, "row d_model"]:
        if sender == 0:
            return self.input_change
        index, head = divmod(sender - 1, self.net.n_heads + 1)
        layer, rows = self.net.layers[index], self.batch.n_live
        if head == self.net.n_heads:
            return self.current.mlps[index][:rows] - self.ablated.mlps[index][:rows]
        new, old = (layer.summable(run.heads[index][:rows, head]) for run in (self.current, self.ablated))
        return self.net.in_trace(lambda: layer.sent((new - old)[None], [head])[0])
