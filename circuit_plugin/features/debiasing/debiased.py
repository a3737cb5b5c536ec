"""SHIFT's outcome: a probe together with the ablation that it is valid under."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save

from ...errors import InputError
from ...files import PathLike, as_path, write_bytes
from ...graph.storage import check_format, reading, stamp
from ..bases.saes import Sae
from ..model import FeatureModel
from .probe import Probe, pooled

if TYPE_CHECKING:
    from ...plugin.model import Model


@dataclass(frozen=True, eq=False, repr=False)
class Debiased:
    features: FeatureModel
    probe: Probe
    removed: tuple[str, ...]
    report: dict[str, Any]
    """How the features were `chosen`, the `accuracy` of each probe, the test `groups`, and `provenance`."""

    def predict(self, texts: Sequence[str]) -> list[str]:
        """Each text's label, read with the removed features at zero."""
        if isinstance(texts, str):
            raise InputError("texts is one string. Give a list of them.")
        probe = self.probe
        return (
            probe.predict(pooled(self.features, texts, probe.site, probe.pooling, self.removed)) if len(texts) else []
        )

    def __repr__(self) -> str:
        return f"Debiased({len(self.removed):,} features removed, probe at {self.probe.site})"

    def save(self, path: PathLike) -> None:
        """Write one safetensors file with the probe and the SAEs that it needs. The model is recorded, not copied."""
        saes = self.features.saes
        details = {
            **stamp("shift"),
            "probe": self.probe.to_dict(),
            "saes": {site: sae.settings for site, sae in saes.items()},
            "removed": self.removed,
            "report": self.report,
        }
        tensors = {f"{site}/{name}": x.clone() for site, sae in saes.items() for name, x in sae.tensors.items()}
        tensors["details"] = torch.frombuffer(bytearray(json.dumps(details).encode()), dtype=torch.uint8)
        write_bytes(path, save({name: x.contiguous() for name, x in tensors.items()}))

    @classmethod
    def load(cls, path: PathLike, model: Model | None = None) -> Debiased:
        """Without a `model`, the recorded one is loaded by name, and must still have the recorded weights."""
        with reading("result of SHIFT", path):
            try:
                tensors = load(as_path(path).read_bytes())
            except SafetensorError as error:
                raise ValueError(error) from error
            details = json.loads(tensors["details"].numpy().tobytes())
            check_format("shift", details)
            saes = {
                site: Sae(
                    {key.partition("/")[2]: x for key, x in tensors.items() if key.startswith(f"{site}/")}, settings
                )
                for site, settings in details["saes"].items()
            }
            probe, recorded = Probe.from_dict(details["probe"]), details["report"]["provenance"]["model"]
        if model is None:
            from ...plugin.loading import load as load_model

            if recorded.get("remote"):
                raise InputError(f"{path} was made on a server. Load {recorded['name']} there, and pass it as model=.")
            model = load_model(recorded["name"], revision=recorded["revision"], dtype=recorded["dtype"])
            now = model.identity()
            for part in (part for part in ("weights", "tokenizer") if now[part] != recorded[part]):
                raise InputError(
                    f"{recorded['name']} does not have the recorded {part}. Load it yourself, and pass model=."
                )
        return cls(FeatureModel(model, saes), probe, tuple(details["removed"]), details["report"])
