"""A published head's folder, checked against the target. None of the folder's code is run."""

import contextlib
import dataclasses
import functools
import json
import re
from collections.abc import Iterator

import numpy as np

from speculative.drafters.published.dflash import DFlashConfig
from speculative.drafters.published.dspark import DSparkConfig
from speculative.drafters.published.eagle3 import Eagle3Config
from speculative.drafters.published.network import HeadConfig
from speculative.errors import Error, excerpt
from speculative.formats.hub import ModelFiles
from speculative.formats.huggingface import MODEL_FILES, WeightFiles
from speculative.formats.tensors import NamedTensors, Tensor, in_memory, transposed
from speculative.loading import head_formats, hosts
from speculative.loading.checkpoint import Checkpoint, Weights
from speculative.loading.distilled import output_columns
from speculative.loading.huggingface import check_shapes
from speculative.models.config_json import ConfigJson
from speculative.models.parameters import OUTPUT_COLUMNS
from speculative.text import Tokenizer, folder_tokenizer

_KINDS: dict[str, type[HeadConfig]] = {
    head_formats.EAGLE3: Eagle3Config,
    head_formats.DFLASH: DFlashConfig,
    head_formats.DSPARK: DSparkConfig,
}
# These tensors are no weights: they map the vocabulary, or only training reads them.
_NO_WEIGHT = re.compile(r"(^|\.)(d2t|t2d|inv_freq|verifier_(norm|lm_head)\.weight)$")


class PublishedHeadCheckpoint(Checkpoint):
    has_hub_siblings = True

    def __init__(self, files: ModelFiles, kind: str, target: Checkpoint) -> None:
        self.name = files.name
        self.revision = files.revision
        self.generation_config = {}
        self._files = files
        self._weight_files = WeightFiles(files, MODEL_FILES)
        if kind not in _KINDS:
            raise Error(
                f"The draft {self.name} is a head of the kind {kind}, which is not supported; use "
                f"one of these kinds: {', '.join(_KINDS)}."
            )
        with self._refusing("see docs/heads.md for what is supported"):
            self._stored = head_formats.flattened(files.read_json("config.json") or {})
            settings = ConfigJson(self._stored)
            taps = head_formats.read_taps(kind, settings, target.config.decoder_layers)
            self._config = _KINDS[kind].read(self._stored, taps, target.config.max_positions)
            self.trained_for = head_formats.named_target(settings)
            self._require_fit(target, settings)

    @property
    def config(self) -> HeadConfig:
        return self._config

    @functools.cached_property
    def tokenizer(self) -> Tokenizer | None:
        return folder_tokenizer(self._files, self._stored)

    @functools.cached_property
    def weights(self) -> Weights:
        named = NamedTensors(self._weight_files.tensors())
        with self._refusing("use the files of one whole head"):
            config = self._corrected(named)
            table = {k: p for k, p in config.parameters.items() if k != OUTPUT_COLUMNS}
            tensors: dict[str, Tensor] = {}
            for name, parameter in table.items():
                if not (tensor := next(filter(None, map(named.get, parameter.stored)), None)):
                    raise ValueError(f"it lacks the tensor {parameter.stored[0]}")
                tensors[name] = tensor
            check_shapes(table, tensors)
            # Another tensor belongs to a variant, which would draft badly without it.
            others = named.other_than(name for p in table.values() for name in p.stored)
            if unknown := sorted(name for name in others if not _NO_WEIGHT.search(name)):
                raise ValueError(f"config.json does not call for its tensor {excerpt(unknown[0])}")
            tensors = {k: transposed(t) if table[k].transposed else t for k, t in tensors.items()}
            if config.shortlist:
                tensors[OUTPUT_COLUMNS] = in_memory(self._columns())
        return Weights(config, tensors)

    def fetch(self) -> None:
        hosts.on_every_host(super().fetch)

    def _corrected(self, named: NamedTensors) -> HeadConfig:
        """The config, after the tensors show what the head borrows and whether it is a Qwen3."""
        table = dataclasses.replace(self.config, borrowed=()).parameters
        borrowed = tuple(k for k in self.config.borrowable if not named.get(table[k].stored[0]))
        norms = (f"{layer}.self_attn.q_norm.weight" for layer in ("midlayer", "layers.0"))
        head_norms = any(map(named.get, norms))
        return dataclasses.replace(self.config, borrowed=borrowed, head_norms=head_norms)

    def _columns(self) -> np.ndarray:
        """d2t holds the distance from each column of the output matrix to its token's id."""
        config = self.config
        offsets = self._weight_files.integers("d2t")
        if offsets is None:
            raise ValueError("it lacks the tensor d2t")
        if offsets.shape == (config.shortlist,):
            ids = offsets + np.arange(len(offsets))
            if ids.min() >= 0 and ids.max() < config.vocab_size and len(set(ids)) == len(ids):
                return output_columns(ids, config.vocab_size)
        raise ValueError(f"its d2t does not name {config.shortlist} tokens of its vocabulary")

    def _require_fit(self, target: Checkpoint, settings: ConfigJson) -> None:
        head_config = self.config
        target_config = target.config
        depth = target_config.decoder_layers
        sizes = {
            "a hidden size of {}": (head_config.target_embed, target_config.embed),
            "a vocabulary of {}": (head_config.vocab_size, target_config.vocab_size),
            "{} layers": (settings.size("num_target_layers", depth), depth),
        }
        misfits = [
            f"a target with {what.format(wanted)}, and {target.name} has {found}"
            for what, (wanted, found) in sizes.items()
            if wanted != found
        ]
        misfits += [
            f"a target's states after {tap.depth} layers, and {target.name} has {depth}"
            for tap in head_config.taps
            if not 0 <= tap.depth <= depth
        ]
        if target_config.has_encoder:
            misfits = [f"a decoder-only target, and {target.name} has an encoder"]
        if misfits:
            raise Error(
                f"The head {self.name} is for {misfits[0]}; use a head that was trained for this "
                "target."
            )

    def _fingerprint(self) -> str:
        return f"{json.dumps(self._stored, sort_keys=True)} {self._weight_files.fingerprint()}"

    def _stamp(self) -> str:
        return self._weight_files.stamp()

    @contextlib.contextmanager
    def _refusing(self, remedy: str) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise Error(f"Cannot run the head {self.name}: {error}; {remedy}.") from error
