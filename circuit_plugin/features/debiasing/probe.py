"""A linear probe on the residual stream, and the pooled activations that it reads."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from ...engine.site_names import layer_and_kind
from ...errors import InputError, choose, listing
from ...files import PathLike
from ..bases.fit import refuse_absent, site_width
from ..bases.worker import FeatureWorker
from ..circuits.nodes import removable
from ..texts import tokenise

if TYPE_CHECKING:
    from jaxtyping import Float

    from ...runner.worker import State, Worker
    from ..bases.attached import Attached
    from ..bases.worker import FeatureSetup

REGULARISATION = 1.0
"""scikit-learn's alpha, on vectors whose variance is 1 for each dimension on average."""


@dataclass(frozen=True, eq=False)
class Probe:
    weight: Float[np.ndarray, "label d_model"]
    bias: Float[np.ndarray, "label"]
    classes: tuple[str, ...]
    site: str
    """The residual stream that it reads, such as "r4"."""
    pooling: str = "mean"
    """Or "last"."""

    def __post_init__(self) -> None:
        check_reading(self.site, self.pooling)
        if not len(self.weight) == len(self.bias) == len(set(self.classes)) == len(self.classes):
            raise InputError(f"The probe has {len(self.weight)} outputs, and the classes {listing(self.classes)}.")

    @classmethod
    def of(cls, linear: Any, site: str, pooling: str = "mean", classes: Sequence[Any] | None = None) -> Probe:
        """Your own: a `torch.nn.Linear`, or a linear classifier of scikit-learn's. A lone output favours class two."""
        if isinstance(linear, torch.nn.Linear):
            weight = linear.weight.detach().double().cpu().numpy()
            bias = np.zeros(len(weight)) if linear.bias is None else linear.bias.detach().double().cpu().numpy()
        elif hasattr(linear, "coef_") and hasattr(linear, "classes_"):
            weight, classes = np.atleast_2d(linear.coef_), list(linear.classes_) if classes is None else classes
            bias = np.broadcast_to(linear.intercept_, len(weight))
        else:
            raise InputError(
                f"A {type(linear).__name__} is no linear probe. Give a torch.nn.Linear or a fitted classifier."
            )
        if len(weight) == 1:
            weight, bias = np.concatenate([0 * weight, weight]), np.concatenate([0 * bias, bias])
        names = tuple(map(str, range(len(weight)) if classes is None else classes))
        return cls(np.array(weight, dtype=np.float64), np.array(bias, dtype=np.float64), names, site, pooling)

    @classmethod
    def load(cls, path: PathLike, site: Any, pooling: str, classes: Sequence[Any]) -> Probe:
        """A linear layer's `weight` and any `bias`, from a safetensors file."""
        try:
            tensors = load_file(path)
            outputs, inputs = tensors["weight"].shape
            linear = torch.nn.Linear(inputs, outputs, bias="bias" in tensors)
            linear.load_state_dict(tensors)
        except (OSError, SafetensorError, KeyError, ValueError, RuntimeError) as error:
            raise InputError(
                f"Cannot read {path} ({error}). Give a safetensors file with `weight` and `bias`."
            ) from error
        return cls.of(linear, site, pooling, classes)

    @classmethod
    def fit(cls, vectors: Float[np.ndarray, "text d_model"], labels: Sequence[str], site: str, pooling: str) -> Probe:
        """Logistic regression. The scale of a residual stream is arbitrary, so it is taken out first."""
        from sklearn.linear_model import LogisticRegression

        if len(set(labels)) < 2:
            raise InputError(f"Every text has the label {listing(set(labels))}. A probe needs at least two.")
        mean = vectors.mean(0, dtype=np.float64)
        scale = float(np.sqrt(np.mean((vectors - mean) ** 2))) or 1.0
        found = cls.of(
            LogisticRegression(alpha=REGULARISATION, max_iter=2000).fit((vectors - mean) / scale, labels), site, pooling
        )
        return cls(found.weight / scale, found.bias - found.weight @ mean / scale, found.classes, site, pooling)

    def to_dict(self) -> dict[str, Any]:
        return {**vars(self), "weight": self.weight.tolist(), "bias": self.bias.tolist(), "classes": list(self.classes)}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Probe:
        arrays = np.array(stored["weight"]), np.array(stored["bias"])
        return cls(*arrays, tuple(stored["classes"]), stored["site"], stored["pooling"])

    def predict(self, vectors: Float[np.ndarray, "text d_model"]) -> list[str]:
        return [self.classes[index] for index in (vectors @ self.weight.T + self.bias).argmax(1)]

    def setup(self, features: Attached, labels: Sequence[str] = ()) -> FeatureSetup:
        """For a `FeatureWorker` whose goal is this probe's log-odds for these labels."""
        if self.weight.shape[1] != (width := site_width(features.model, self.site)):
            raise InputError(f"The probe reads {self.weight.shape[1]} numbers, and {features.model.name} has {width}.")
        numbers = [self.classes.index(choose("label", label, self.classes)) for label in labels]
        return {
            "probe": {"weight": self.weight, "bias": self.bias, "site": self.site, "pooling": self.pooling},
            "labels": numbers,
        }


def check_reading(site: str, pooling: str) -> None:
    choose("pooling", pooling, ("mean", "last"))
    if not re.fullmatch(r"r[0-9]+|input", str(site)):
        raise InputError(f"A probe reads the residual stream, and {site!r} is not that. Give a site such as 'r4'.")


def up_to[T: Attached](features: T, site: str) -> T:
    """With only the SAEs that can reach a probe at this site."""
    refuse_absent(features.model, site)
    return features.only(name for name in features.saes if layer_and_kind(name) <= layer_and_kind(site))


def pooled(
    features: Attached, texts: Sequence[str], site: str, pooling: str, removed: Iterable[str] = ()
) -> Float[np.ndarray, "text d_model"]:
    """What a probe reads of each text, with the `removed` features at zero. Error terms stay."""
    check_reading(site, pooling)
    refuse_absent(features.model, site)
    nodes = removable(features, removed)
    if late := [name for name in nodes if layer_and_kind(name) > layer_and_kind(site)]:
        raise InputError(f"Features at {listing(late)} come after the probe at {site}. Leave them out.")
    needed = features.only(nodes)
    vectors = np.zeros((len(texts), site_width(features.model, site)), dtype=np.float32)
    with needed.experiment(tokenise(features.model, list(texts))) as experiment:
        setup: FeatureSetup = {"probe": {"site": site, "pooling": pooling}}
        needed.run(experiment, "Pooling", _pool, setup, nodes=nodes, receive=lambda piece: vectors.__setitem__(*piece))
    return vectors


def _pool(worker: Worker, state: State, setup: FeatureSetup, nodes: dict[str, Any]) -> Iterator[Any]:
    features = FeatureWorker(worker, setup)

    def work(examples: list[Any]) -> torch.Tensor:
        batch = features.batch(examples)
        vectors = features.pooled(batch, features.run_without(batch, nodes))
        worker.refuse_non_finite(batch, vectors.isfinite().all(1))
        return vectors

    for indices, vectors in worker.map(state, work):
        worker.advance(len(indices))
        yield indices, vectors.cpu().numpy()
