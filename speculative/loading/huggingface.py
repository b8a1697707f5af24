"""A model that transformers or PEFT saved, in a folder or on the hub."""

import contextlib
import dataclasses
import functools
import json
import re
from collections.abc import Iterator, Mapping

from speculative.errors import Error, excerpt, logger
from speculative.formats import lora
from speculative.formats.hub import CONFIG_FILES, Json, ModelFiles
from speculative.formats.huggingface import ADAPTER_FILES, MODEL_FILES, WeightFiles
from speculative.formats.tensors import (
    NamedTensors,
    Tensor,
    are_copies,
    in_memory,
    shifted,
    transposed,
)
from speculative.kernels import Backend
from speculative.loading import hosts
from speculative.loading.checkpoint import Checkpoint, Weights
from speculative.loading.head_formats import IsDraftHead, head_kind
from speculative.models import registry
from speculative.models.config import ModelConfig
from speculative.models.config_json import ConfigJson
from speculative.models.model import LoadedModel
from speculative.models.parameters import EMBEDDING, OUTPUT, Parameter, Table
from speculative.text import Tokenizer, folder_tokenizer
from speculative.text.auto_tokenizer import TOKENIZER_FILES

_OTHER_MODEL = "see docs/checkpoints.md for what is supported"
_MERGE = "merge it with PEFT's merge_and_unload, and name the merged model"
_OLD_EAGLE = "it is an EAGLE-1 or EAGLE-2 head, which is not supported; use an EAGLE-3 head"
_ONE_MODEL = "use the files of one whole model"
_FORCED_KEYS = ("forced_bos_token_id", "forced_eos_token_id")
# transformers saves these, or once did, although it computes them or may never read them.
_BUFFER = re.compile(
    r"(^|\.)(attn\.(masked_)?bias|inv_freq|position_ids|version|embed_positions\.\w+"
    r"|shared\.weight|EncDecAttention\.relative_attention_bias\.weight)$"
)
_SHOWN_TENSORS = 4
# Text never reaches these, and their layers' names end as the text model's do.
_IMAGE_TENSOR = re.compile(r"(^|\.)(vision_tower|multi_modal_projector)\.")


class HuggingFaceCheckpoint(Checkpoint):
    has_hub_siblings = True

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name = name
        self._files = self._base = ModelFiles(name, revision)
        self._files.find(*CONFIG_FILES, required=True)
        stored = self._files.read_json("config.json")
        self._adapter = self._files.read_json("adapter_config.json")
        if self._adapter is not None:
            with self._refusing(_MERGE):
                lora.check_settings(self._adapter)
            if stored is None or self._files.find(*MODEL_FILES) is None:
                self._base = self._open_base(self._adapter)
                stored = self._base.read_json("config.json")
        if stored is None:
            at = f" at the revision {revision}" if revision else ""
            raise Error(
                f"{self._base.name} has no config.json{at}; give a Hugging Face or T5X checkpoint."
            )
        if kind := head_kind(stored):
            raise IsDraftHead(self._base, kind)
        if self._base is not self._files and stored.get("quantization_config"):
            raise Error(
                f"The base model of {name}, {self._base.name}, is a quantized copy; name the "
                "unquantized one in base_model_name_or_path, in the adapter's adapter_config.json."
            )
        self._stored, self.revision = stored, self._files.revision
        self._has_warned_of_unused = False
        self._weight_files = [WeightFiles(self._base, MODEL_FILES)]
        if self._adapter is not None:
            self._weight_files.append(WeightFiles(self._files, ADAPTER_FILES))
        generation = self._files.read_json("generation_config.json")
        if generation is None:
            generation = self._base.read_json("generation_config.json")
        if generation is None:  # Before that file existed, config.json held its settings.
            self.generation_config = stored
        else:  # transformers then ignores the forced tokens in config.json.
            self.generation_config = generation
            stored = stored | dict.fromkeys(_FORCED_KEYS)
        with self._refusing(_OTHER_MODEL):
            self._config = registry.read_config(stored, generation)

    @property
    def config(self) -> ModelConfig:
        return self._config

    @property
    def config_json(self) -> Json:
        return registry.with_model_type(self._stored)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer | None:
        """An adapter's own tokenizer wins over its base model's."""
        config = self.config_json
        return folder_tokenizer(self._files, config) or folder_tokenizer(self._base, config)

    @functools.cached_property
    def weights(self) -> Weights:
        config = self.config
        named = NamedTensors(_text_tensors(self._weight_files[0]))
        tensors: dict[str, Tensor] = {}
        with self._refusing(_ONE_MODEL):
            for name, parameter in config.parameters.items():
                copies = [tensor for tensor in map(named.get, parameter.stored) if tensor]
                if not copies and name == EMBEDDING and (output := config.parameters[OUTPUT]).tied:
                    copies = [tensor for tensor in map(named.get, output.stored) if tensor]
                if not copies and parameter.default:
                    copies = [in_memory(parameter.default(*parameter.shape))]
                if not copies and not parameter.tied:
                    if named.get("fc.weight"):  # Such a head has the config of a small Llama.
                        raise Error(f"Cannot run {self.name}: {_OLD_EAGLE}.")
                    raise ValueError(f"it lacks the tensor {parameter.stored[0]}")
                tensors[name] = _tied_tensor(copies or [tensors[EMBEDDING]], parameter)
            check_shapes(config.parameters, tensors)
            self._warn_of_unused(named)
            config = self.corrected_config(tensors)
        if self._adapter is not None:
            with self._refusing(_MERGE):
                adapter = lora.Adapter(self._adapter, _text_tensors(self._weight_files[1]))
                config, tensors = _adapted(config, tensors, adapter)
        if config.parameters[OUTPUT].tied and tensors[OUTPUT] is not tensors[EMBEDDING]:
            self.has_own_output = not are_copies(tensors[OUTPUT], tensors[EMBEDDING])
        for name, parameter in config.parameters.items():
            tensor = transposed(tensors[name]) if parameter.transposed else tensors[name]
            tensors[name] = shifted(tensor, parameter.offset) if parameter.offset else tensor
        return Weights(config, tensors)

    def corrected_config(self, tensors: Mapping[str, Tensor]) -> ModelConfig:
        return self.config.corrected_by_weights(ConfigJson(self._stored), tensors)

    def fetch(self) -> None:
        hosts.on_every_host(super().fetch)

    def load(self, backend: Backend, bits: int | None = None) -> LoadedModel:
        self.fetch()  # A host whose download fails must not leave the others waiting.
        return super().load(backend, bits)

    def transformers_files(self) -> dict[str, bytes]:
        if self._adapter is not None:
            raise Error(f"{self.name} is an adapter; {_MERGE}.")
        names = ("config.json", "generation_config.json", *TOKENIZER_FILES)
        return {name: path.read_bytes() for name in names if (path := self._files.find(name))}

    def stored_names(self) -> dict[str, str]:
        named = NamedTensors(_text_tensors(self._weight_files[0]))
        table = self.config.parameters
        found = {name: filter(None, map(named.full_name, p.stored)) for name, p in table.items()}
        return {name: first for name, copies in found.items() if (first := next(copies, None))}

    def _fingerprint(self) -> str:
        settings = json.dumps([self._stored, self._adapter, self.config.special], sort_keys=True)
        return " ".join([settings, *(files.fingerprint() for files in self._weight_files)])

    def _stamp(self) -> str:
        return " ".join(files.stamp() for files in self._weight_files)

    def _warn_of_unused(self, named: NamedTensors) -> None:
        """Warns of unused tensors. As in transformers they are no error, since a config may cut a
        model short on purpose."""
        wanted = (
            name for parameter in self.config.parameters.values() for name in parameter.stored
        )
        unused = [name for name in named.other_than(wanted) if not _BUFFER.search(name)]
        if unused and not self._has_warned_of_unused:
            self._has_warned_of_unused = True
            # A layer's tensors are named together.
            parts = sorted({re.sub(r"(\.\d+\.).+", r"\1*", name) for name in unused})
            more = len(parts) - _SHOWN_TENSORS
            logger.warning(
                "%s has tensors that its config.json does not call for, and runs without them: "
                "%s%s; if they belong to the model, correct config.json.",
                self._base.name,
                ", ".join(map(excerpt, parts[:_SHOWN_TENSORS])),
                f" and {more} more" if more > 0 else "",
            )

    def _open_base(self, adapter: Json) -> ModelFiles:
        settings = ConfigJson(adapter)
        with self._refusing("name its base model in adapter_config.json"):
            if not (name := settings.get("base_model_name_or_path", str, "")):
                raise settings.invalid("base_model_name_or_path")
            revision = settings.get("revision", str, "")
        try:
            base = ModelFiles(name, revision or None)
            base.find("config.json", required=True)
        except Error as error:
            raise Error(f"{self.name} is an adapter, and needs its base model. {error}") from error
        return base

    @contextlib.contextmanager
    def _refusing(self, remedy: str) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise Error(f"Cannot run {self.name}: {error}; {remedy}.") from error


def is_never_read(name: str) -> bool:
    """Whether transformers may hold a tensor of this name that text does not depend on."""
    return bool(_BUFFER.search(name) or _IMAGE_TENSOR.search(name))


def _text_tensors(files: WeightFiles) -> dict[str, Tensor]:
    return {
        name: tensor for name, tensor in files.tensors().items() if not _IMAGE_TENSOR.search(name)
    }


def _tied_tensor(copies: list[Tensor], parameter: Parameter) -> Tensor:
    if not all(other is copies[0] or are_copies(copies[0], other) for other in copies[1:]):
        raise ValueError(f"{', '.join(parameter.stored)} should be one tensor, but they differ")
    return copies[0]


def check_shapes(table: Table, tensors: dict[str, Tensor]) -> None:
    for name, parameter in table.items():
        shape = parameter.shape[::-1] if parameter.transposed else parameter.shape
        if tensors[name].shape != shape:
            raise ValueError(
                f"{parameter.stored[0]} has the shape {tensors[name].shape}, but config.json "
                f"calls for {shape}"
            )


def _adapted(config: ModelConfig, base: dict[str, Tensor], adapter: lora.Adapter) -> Weights:
    """As in PEFT, a tied embedding and output matrix share only their trainable tokens."""
    tensors = {}
    embedding = config.parameters[EMBEDDING].stored
    for name, parameter in config.parameters.items():
        inputs_first = not parameter.transposed and parameter.kind != "vector"
        sharing = embedding if name == EMBEDDING or parameter.tied else ()
        copies = [adapter.apply(s, base[name], inputs_first, sharing) for s in parameter.stored]
        changed = [copy for copy in copies if copy is not base[name]]
        tensors[name] = _tied_tensor(changed or [base[name]], parameter)
    adapter.require_all_applied()
    # An adapter that was trained with added tokens carries the enlarged embedding.
    config = dataclasses.replace(config, vocab_size=tensors[EMBEDDING].shape[0])
    check_shapes(config.parameters, tensors)
    return Weights(config, tensors)
