"""The model that a run starts from, which may be another run, one of its checkpoints, or an adapter.

Those can change or vanish while the new run still needs them, so the new run keeps a copy in `starting_model/`.
"""

import dataclasses
import json
import logging
import math
from pathlib import Path
from typing import Any

import jax
import numpy as np

from maxqwen.config.architecture import GDN
from maxqwen.config.schema import LoRAConfig, ModelConfig
from maxqwen.config.vision import VisionShape
from maxqwen.distributed import hosts
from maxqwen.errors import UserError, writing
from maxqwen.layers import lora
from maxqwen.layers.weight import map_weights, named_weights
from maxqwen.model import Execution, Model
from maxqwen.storage import bucket, files, lease
from maxqwen.storage.hub import ModelSource
from maxqwen.train.identity import different_run
from maxqwen.train.lineage import COPY_FOLDER, RECORD_FILE, Lineage, copied_model, read_lineage
from maxqwen.train.run_folder import read_run_config, run_path, saved_steps
from maxqwen.train.saved import AdapterModel, CheckpointModel, SavedModel, find_model, host_shapes
from maxqwen.weights.origin import Origin
from maxqwen.weights.random import random_weights

_log = logging.getLogger(__name__)


def starting_point(config: ModelConfig, adapters: LoRAConfig, seed: int, output_dir: str) -> Origin:
    """Returns the model that `model.path` names, to start or resume a run from. It reads no weights and writes nothing.

    Call `keep_in` on it before asking for its weights.
    """
    try:
        saved = find_model(config, seed)
    except UserError:
        if kept := _from_earlier_copy(config, adapters, seed, output_dir, source_is_gone=True):
            return kept
        raise
    if type(saved) is SavedModel and not saved.run:
        return _ModelFolder(config, seed, saved.origin.source)
    if config.init == "random":
        raise UserError(f"model.init=random would discard {saved.description}. Set model.init=pretrained")
    if kept := _from_earlier_copy(config, adapters, seed, output_dir, source_is_gone=False):
        return kept
    if type(saved) is SavedModel and saved.run and saved_steps(saved.run):
        saved = CheckpointModel(saved.run, None, config)  # It has the FP32 weights, which an export may round.
    lineage = _lineage(saved, config, adapters)
    return _Copy(config, seed, adapters, saved, lineage, is_copy=False)


class _ModelFolder(Origin):
    """A model folder or hub model, which the run reads where it is."""

    def keep_in(self, folder: Path) -> None:
        """Removes the copy that an earlier start from another model left, which would be taken for this run's."""
        if hosts.leads() and (lineage := read_lineage(folder)):
            if saved_steps(folder):
                raise _began_elsewhere(folder, lineage.description, self.config.path)
            if Path(self.source.name).resolve() != Path(str(folder), COPY_FOLDER).resolve():
                _remove_copy(folder, lineage)


class _Copy(Origin):
    """A checkpoint, run or adapter. `keep_in` copies it, and all else is answered by the copy."""

    def __init__(
        self, config: ModelConfig, seed: int, adapters: LoRAConfig, saved: SavedModel, lineage: Lineage, is_copy: bool
    ) -> None:
        """`saved` is the model to copy, or the copy itself if `is_copy` is set."""
        self.config = config
        self._seed = seed
        self._adapters = adapters
        self._saved = saved
        self._lineage = lineage
        self._copy = saved if is_copy else None
        self.continues_adapter = lineage.is_adapter
        # The run pins `model.revision` to this commit, so it is that of `model.path` and not of a base.
        self.source = ModelSource(config.path, lineage.commit, ())
        self.config_file = saved.origin.config_file
        self.architecture = saved.origin.architecture
        self.tokenizer = saved.origin.tokenizer

    def keep_in(self, folder: Path) -> None:
        """Writes `starting_model/`, unless the run has it already. All hosts call it together."""
        if not self._copy:
            self._write(folder)
            hosts.gather(None)
            self._copy = find_model(copied_model(folder, self._lineage, self.config), self._seed)
            self.tokenizer = self._copy.origin.tokenizer

    def vision(self) -> VisionShape | None:
        """Reads the shape of the tower of the model that is copied."""
        return (self._copy or self._saved).origin.vision()

    def check(self, shapes: Model) -> None:
        """Matches the copy's tensors to the model."""
        self._kept.origin.check(shapes)

    def describe(self) -> dict[str, Any]:
        """Returns the record of the copy, or of its base and the adapter."""
        kept = self._kept
        adapter = {"the starting adapter": kept.adapter.digest()} if isinstance(kept, AdapterModel) else {}
        return kept.origin.describe() | adapter

    def weights(self, shapes: Model) -> Model:
        """Returns `shapes` filled with the starting weights, and with the adapter that goes on training."""
        return self._kept.read(shapes) if self.continues_adapter else self._kept.origin.weights(shapes)

    def export(self, model: Model, folder: Path, dtype: str | None = None) -> None:
        """Writes a Hugging Face folder."""
        self._kept.origin.export(model, folder, dtype)

    def export_adapter(self, model: Model, folder: Path, dtype: str | None = None) -> None:
        """Writes the adapters, whose base is the copy or the base of the adapter that they began as."""
        self._kept.origin.export_adapter(model, folder, dtype)

    @property
    def _kept(self) -> SavedModel:
        assert self._copy, "keep_in must be called before the starting model is used"
        return self._copy

    def _write(self, folder: Path) -> None:
        earlier = read_lineage(folder) if hosts.leads() else None
        if hosts.leads():
            self._check_may_write(folder, earlier)
        _log.info("Copying %s to %s, to start from", self._saved.description, folder / COPY_FOLDER)
        # Every host reads it, since Orbax has them all wait for each other. Only the leader writes.
        model = self._saved.on_host(frozen=not self.continues_adapter)
        if hosts.leads():
            if earlier:
                _remove_copy(folder, earlier)
            lease.confirm(folder)
            with writing(folder / RECORD_FILE), bucket.errors():
                record = json.dumps(dataclasses.asdict(self._lineage), indent=1)
                files.replace(files.user_path(folder / RECORD_FILE), [record.encode()])
        if self.continues_adapter:
            self._saved.origin.export_adapter(self._with_new_adapters(model), folder / COPY_FOLDER)
        else:
            self._saved.origin.export(model, folder / COPY_FOLDER, "float32")

    @bucket.errors()
    def _check_may_write(self, folder: Path, earlier: Lineage | None) -> None:
        if saved_steps(folder):
            began = earlier.description if earlier else read_run_config(folder).model.path
            raise _began_elsewhere(folder, began, self.config.path)
        if not earlier and (folder / COPY_FOLDER).exists():
            raise UserError(f"{folder / COPY_FOLDER} was not written by a run; set another output_dir")

    def _with_new_adapters(self, model: Model) -> Model:
        """Returns the adapters of the new run: those of `model`, and new ones on the layers that it did not adapt."""
        trained = named_weights(model)
        adapters, frozen = lora.split(host_shapes(self._saved.origin, Execution(lora=self._adapters)))

        def choose(name: str, new: Any) -> jax.Array:
            # Two factors of zeros, which stand for a layer that an adapter lacks, would never get a gradient.
            pair = [trained.get(name[:-1] + factor) for factor in "ab"]
            return trained[name] if any(np.any(np.asarray(x)) for x in pair if x is not None) else new.get_value()

        return lora.join(map_weights(choose, random_weights(adapters, self._seed)), frozen)


def _from_earlier_copy(
    config: ModelConfig, adapters: LoRAConfig, seed: int, output_dir: str, *, source_is_gone: bool
) -> _Copy | None:
    """Returns the copy in `output_dir` if the run resumes, or if it starts again and has only that copy left."""
    try:
        folder = run_path(output_dir)
        lineage = read_lineage(folder)
    except (OSError, UserError):  # A dry run may not reach the folder. `keep_in` reports any such fault.
        return None
    if not lineage:
        return None
    resumes = bool(saved_steps(folder))
    names = [*lineage.paths, read_run_config(folder).model.path] if resumes else lineage.paths
    if config.path not in names and _absolute(config.path) not in names:
        if resumes:
            raise _began_elsewhere(folder, lineage.description, config.path)
        return None
    if not resumes:
        is_whole = (folder / COPY_FOLDER / lineage.last_file).exists()
        if not (source_is_gone and is_whole and lineage.lora == adapters.summary):
            return None
        _log.warning("%s cannot be read now, so the run starts from its earlier copy", lineage.description)
    copy = find_model(copied_model(folder, lineage, config), seed)
    return _Copy(config, seed, adapters, copy, lineage, is_copy=True)


def _lineage(saved: SavedModel, config: ModelConfig, adapters: LoRAConfig) -> Lineage:
    """Decides whether an adapter goes on training or is merged, and says so."""
    differences = _differences(saved, adapters) if adapters.rank else []
    continues = bool(saved.lora and adapters.rank and not differences)
    if differences:
        _log.warning(
            "%s is merged into its base, and new adapters train on the result. To go on training it instead, set %s",
            *(saved.description, " ".join(differences)),
        )
    elif saved.lora:
        _log.info("Starting from %s, which %s", saved.description, "goes on training" if continues else "is merged")
    origin = saved.origin
    inherited = origin.config.tokenizer and not config.tokenizer
    tokenizer = origin.tokenizer.name if origin.tokenizer.commit else _absolute(origin.tokenizer.name)
    return Lineage(
        description=saved.description,
        paths=[config.path, _absolute(config.path)],
        commit=saved.source.commit if isinstance(saved, AdapterModel) else None,
        lora=adapters.summary,
        is_adapter=continues,
        tokenizer=tokenizer if inherited else None,
        tokenizer_revision=origin.tokenizer.commit if inherited else None,
    )


def _differences(saved: SavedModel, wanted: LoRAConfig) -> list[str]:
    """Lists, as overrides, the settings that `wanted` would need to go on training the adapters of `saved`."""
    if not saved.lora:
        return []
    architecture = saved.origin.architecture
    kinds = {"gdn" if kind == GDN else "attention" for kind in architecture.layer_types}
    possible = kinds | ({"mlp"} if architecture.mlp_width else set()) | ({"experts"} if architecture.moe else set())
    targets = saved.adapter.targets() if isinstance(saved, AdapterModel) else possible & set(saved.lora.targets)
    differences = []
    if saved.lora.rank != wanted.rank:
        differences.append(f"lora.rank={saved.lora.rank}")
    if not math.isclose(saved.lora.alpha, wanted.alpha, rel_tol=1e-8):
        differences.append(f"lora.alpha={saved.lora.alpha:.10g}")
    if not targets <= set(wanted.targets):
        differences.append(f"lora.targets=[{','.join(sorted(targets))}]")
    return differences


def _remove_copy(folder: Path, lineage: Lineage) -> None:
    """After a kill at any point, what is left is known to be a run's, and is not taken for a whole copy."""
    lease.confirm(folder)
    copy = files.user_path(folder / COPY_FOLDER)
    with writing(copy), bucket.errors():
        (copy / lineage.last_file).unlink(missing_ok=True)
        copy.rmtree(missing_ok=True)
        (folder / RECORD_FILE).unlink()


def _began_elsewhere(folder: Path, began: str, path: str) -> UserError:
    return different_run(folder, [f"it began from {began}, and model.path is {path}"])


def _absolute(path: str) -> str:
    return path if files.is_remote(path) else str(Path(path).expanduser().absolute())
