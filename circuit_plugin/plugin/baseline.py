"""What ablated edges carry in a user's own trace."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..engine.ablation import MEANS, record_prompts, zeros
from ..engine.batch import aligned_positions, first_live
from ..errors import InputError
from ..runner.experiment import Experiment, check_graph
from ..tasks.example import count_unequal
from ..tasks.task import Task

if TYPE_CHECKING:
    from jaxtyping import Float, Int

    from ..graph import Circuit, Graph
    from ..runner.model import RunnableModel


@dataclass(frozen=True, repr=False)
class AblatedRun:
    model: RunnableModel
    outputs: list[Float[Tensor, "token width"]]
    """The input, then each layer's heads and MLP, for the tokens of every prompt in turn."""
    lengths: list[int]
    clean: dict[str, Tensor] | None = None
    """For a task: its clean prompts, padded on the left, to pass to `trace`."""
    spans: tuple[str, ...] = ()
    span_of: Int[Tensor, "token"] | None = None
    is_ragged: bool = False
    """Whether some of it was gathered from corrupted prompts of other lengths."""

    def placing(self, circuit: Circuit) -> Circuit:
        """A circuit that was written by hand, on this run's positions."""
        return circuit.on(replace(circuit.graph, spans=self.spans))

    def check(self, model: RunnableModel, graph: Graph) -> None:
        if self.model is not model:
            raise InputError("The baseline was recorded on another model. Record it on this one.")
        check_graph(model, graph)
        if graph.spans and graph.spans != self.spans:
            raise InputError(
                f"The circuit has positions by {graph.positions} that the baseline lacks. "
                f"Use model.baseline(task, positions={graph.positions!r})."
            )

    def placed(self, inputs: dict[str, Any], by_span: bool) -> tuple[list[Tensor], Int[Tensor, "prompt pos"]]:
        """The outputs and spans, padded as the traced `inputs` are."""
        real = inputs.get("attention_mask")
        if real is None:
            tokens = inputs.get("input_ids")
            real = torch.ones((inputs["inputs_embeds"] if tokens is None else tokens).shape[:2])
        real = real.to(self.outputs[0].device, torch.bool)
        if real.sum(1).tolist() != self.lengths:
            raise InputError(
                f"The traced prompts have {real.sum(1).tolist()} tokens and the baseline's {self.lengths}. "
                "Record it from prompts of the same lengths or, if it is a task's, trace `baseline.clean`."
            )

        def pad(values: Tensor) -> Tensor:
            return values.new_zeros(*real.shape, *values.shape[1:]).index_put((real,), values)

        spans = pad(self.span_of) if by_span and self.span_of is not None else torch.zeros_like(real).long()
        return [pad(output) for output in self.outputs], spans


def record_baseline(model: RunnableModel, source: Any, positions: str | None) -> AblatedRun:
    if isinstance(source, Task):
        return _of_task(Experiment(model, source, positions=positions))
    if positions is not None:
        raise InputError("Positions come from a task. Pass the task instead of prompts.")
    found: list[dict[str, Tensor]] = []
    with model.trace(source) as tracer:
        found.append(model.inputs[1])
        tracer.stop()
    ids = found[0]["input_ids"]
    real = found[0].get("attention_mask", torch.ones_like(ids)).bool()
    prompts = [row[keep].tolist() for row, keep in zip(ids, real, strict=True)]
    return AblatedRun(model, _recorded(model, prompts), [len(prompt) for prompt in prompts])


def _recorded(model: RunnableModel, prompts: list[list[int]]) -> list[Tensor]:
    with model.engine() as net:
        batch, outputs = record_prompts(net, prompts)
    real = batch.real_tokens()
    return [batch.spread(output)[real].to(net.dtype) for output in outputs]


def _of_task(experiment: Experiment) -> AblatedRun:
    model, examples = experiment.model, experiment.examples
    lengths = [len(example["clean"]) for example in examples]
    if experiment.ablation == "corrupted":
        prompts = [example["corrupted"] or [] for example in examples]
        firsts = accumulate(map(len, prompts), initial=0)
        aligned = [first + at for first, each in zip(firsts, examples, strict=False) for at in aligned_positions(each)]
        outputs = [output[aligned] for output in _recorded(model, prompts)]
    else:
        with experiment:
            net = experiment.host.net
            means = [torch.as_tensor(mean, device=net.device) for mean in experiment.means() or zeros(net, 1)]
        positions = torch.cat([torch.arange(length) for length in lengths]).clamp(max=len(means[0]) - 1)
        outputs = [mean[positions] for mean in means]
        if experiment.ablation in MEANS:
            spared = [number for number, example in enumerate(examples) if first_live(example, 1)]
            rows = torch.tensor([0, *lengths]).cumsum(0)[spared]
            own = _recorded(model, [example["clean"][:1] for example in examples])
            for output, first in zip(outputs, own, strict=True):
                output[rows] = first[spared]
    width = max(lengths)
    clean = {
        "input_ids": torch.tensor([(example["clean"][:1] * width + example["clean"])[-width:] for example in examples]),
        "attention_mask": (torch.arange(width) >= width - torch.tensor(lengths)[:, None]).long(),
    }
    span_of = torch.tensor([span for example in examples for span in example["spans"]], device=outputs[0].device)
    return AblatedRun(model, outputs, lengths, clean, experiment.graph.spans, span_of, count_unequal(examples) > 0)
