"""One checkpoint under an audit's settings: what identifies it, and the one model that a process holds."""

import gc
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ...errors import InputError
from ...runner.ndif.server import Server
from .folders import MODEL_FILES, is_among
from .placement import Placement, resolve
from .store import digest

if TYPE_CHECKING:
    from ...plugin.model import Model
    from .audit_file import AuditFile
    from .checkpoints import Checkpoint

_held: dict[str, Model] = {}


def release_model() -> None:
    if _held:
        _held.clear()
        gc.collect()  # nnsight's wrappers and the modules refer to each other.


def served_as(checkpoint: Checkpoint) -> tuple[str | None, ...]:
    """What tells remote models apart, since their folders need hold no weights."""
    return Server.of(True).host, checkpoint.source, checkpoint.revision


class Weights:
    def __init__(self, audit: AuditFile, checkpoint: Checkpoint) -> None:
        if checkpoint.problem:
            raise InputError(checkpoint.problem)
        self.audit, self.checkpoint, self.settings = audit, checkpoint, audit.settings
        self.files = checkpoint.contents(audit.store)

    @cached_property
    def placement(self) -> Placement:
        return self.audit.placement

    @cached_property
    def key(self) -> str:
        """A digest of all that decides the model's outputs."""
        return digest(self._model_files, self.placement, self.settings.remote and served_as(self.checkpoint))

    @cached_property
    def contents(self) -> str:
        """What findings and trained SAEs know a checkpoint by. It is the same on every machine, and must stay the same
        in every release: otherwise a stored checkpoint would seem to have been overwritten."""
        device, served = (
            (self.settings.device or "").partition(":")[0],
            self.settings.remote and served_as(self.checkpoint),
        )
        return digest(digest(self._model_files, self.settings.dtype, device, served), self.reading_key)

    @property
    def _model_files(self) -> dict[str, str]:
        return {name: value for name, value in self.files.items() if is_among(name, MODEL_FILES)}

    @cached_property
    def reading_key(self) -> str:
        """A digest of all that decides how prompts become tokens: the tokenizer, and the config's limits."""
        other = self.audit.tokenizer and self.audit.tokenizer.contents(self.audit.store)
        kept = [
            {name: x for name, x in files.items() if ".safetensors" not in name} for files in (self.files, other or {})
        ]
        return digest(kept, self.settings.dtype, self.settings.device)

    @property
    def shards(self) -> list[str]:
        return sorted(value for name, value in self.files.items() if name.endswith(".safetensors") and "/" not in name)

    def tokenizer(self) -> Any:
        from ...models.loading import load_tokenizer

        where = self.audit.tokenizer or self.checkpoint
        tokenizer = load_tokenizer(where.source, where.commit)
        where.refuse_if_changed()
        return tokenizer

    def config(self) -> Any:
        from ...models.loading import load_config

        return load_config(self.checkpoint.source, self.checkpoint.commit)

    def model(self) -> Model:
        from ...plugin.loading import load

        checkpoint, settings = self.checkpoint, self.settings
        key = digest(checkpoint.source, checkpoint.signature, self.key, self.reading_key)
        if key not in _held:
            release_model()
            # Torch is imported by now, so this is its own word and no longer the store's note of it.
            if (now := resolve(settings, self.audit.store)) != self.placement:
                raise InputError(f"The device is now {now.device}, not {self.placement.device}. Audit it again.")
            model = load(
                checkpoint.source,
                # A server knows its models by the names of their revisions.
                revision=checkpoint.revision if settings.remote else checkpoint.commit,
                tokenizer=self.tokenizer(),
                device=settings.device,
                dtype=settings.dtype if settings.remote else self.placement.dtype,
                remote=settings.remote,
            )
            checkpoint.refuse_another_base()
            # Weights on a CPU are mapped from their files. Copying over such a file would kill this process.
            for weight in model.module.parameters():
                if weight.device.type == "cpu":
                    weight.data = weight.data.clone()
            _held[key] = model
        return _held[key]
