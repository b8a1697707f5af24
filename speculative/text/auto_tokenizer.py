"""Loads `AutoTokenizer` without running a folder's own code, and corrects what it gets wrong."""

import json
import logging
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType
from typing import Any, cast

from speculative.errors import Error
from speculative.formats.hub import Json, ModelFiles, damaged, read_json
from speculative.text.huggingface import BYT5, HuggingFaceTokenizer
from speculative.text.sentence_piece import parse_model
from speculative.text.tokenizer import Tokenizer

# Importing transformers takes over a second, so that overlaps reading the weights. One thread only,
# because transformers' lazy imports are not thread-safe.
_LOADER = ThreadPoolExecutor(1)

_SETTINGS = "tokenizer_config.json"
_SPECIAL_TOKENS = "special_tokens_map.json"
_SPIECE = "spiece.model"
_OLDER_VOCABULARIES = (
    _SPIECE, "tokenizer.model", "vocab.json", "merges.txt", "sentencepiece.bpe.model", "source.spm",
    "target.spm",
)  # fmt: skip
_OPTIONAL_FILES = (
    _SPECIAL_TOKENS,
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
)
TOKENIZER_FILES = (_SETTINGS, "tokenizer.json", *_OLDER_VOCABULARIES, *_OPTIONAL_FILES)
_REMEDY = "or name a tokenizer.json with vocabulary"


class _FutureTokenizer:
    """Stands for a tokenizer that loads in the background. Any attribute waits for the load."""

    def __init__(self, load: Callable[[], Any], origin: str) -> None:
        self._future = _LOADER.submit(lambda: HuggingFaceTokenizer(load()))
        self._origin = origin

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # `copy` looks for its hooks before there is a future.
            raise AttributeError(name)
        error = self._future.exception()
        if error and not isinstance(error, Error):  # `tokenizers` raises plain Exception.
            raise damaged(self._origin, error) from error
        return getattr(self._future.result(), name)


def folder_tokenizer(files: ModelFiles, config: Json) -> Tokenizer | None:
    """The model's tokenizer, or None if it has no vocabulary. `config` holds config.json.

    For a folder without a vocabulary, transformers would make one up from a few tokens.
    """
    settings = files.find(_SETTINGS)
    whole = files.find("tokenizer.json")
    found = [whole] if whole else [path for path in map(files.find, _OLDER_VOCABULARIES) if path]
    if {path.name for path in found} in ({"vocab.json"}, {"merges.txt"}):
        raise Error(f"{files.name} needs vocab.json and merges.txt; copy both, {_REMEDY}.")
    if not found and settings and read_json(settings).get("tokenizer_class") == BYT5:
        found = [settings]
    if not found:
        return None
    for filename in _OPTIONAL_FILES:
        files.find(filename)  # Downloads the file to where transformers will look.
    folder = found[0].parent
    origin = f"the tokenizer of {files.name}"
    return cast(Tokenizer, _FutureTokenizer(lambda: _load(folder, files.name, config), origin))


def file_tokenizer(content: bytes, location: str) -> Tokenizer:
    """A tokenizer.json, as it is stored."""

    def load() -> Any:
        import tokenizers

        backend = tokenizers.Tokenizer.from_str(content.decode("utf-8-sig"))
        return _import_transformers().TokenizersBackend(tokenizer_object=backend)

    return cast(Tokenizer, _FutureTokenizer(load, location))


def _load(folder: Path, name: str, config: Json) -> Any:
    transformers = _import_transformers()
    settings = read_json(folder / _SETTINGS) if (folder / _SETTINGS).exists() else {}
    named = settings.get("tokenizer_class") or config.get("tokenizer_class")
    known = transformers.models.auto.tokenization_auto.tokenizer_class_from_name
    if named and not (known(named) or known(named.removesuffix("Fast"))):
        raise Error(
            f"The tokenizer of {name} is a {named}, which transformers does not have, and a "
            f"folder's own code is never run; use another model, {_REMEDY}."
        )
    if settings.get("separate_vocabs"):
        raise Error(
            f"The tokenizer of {name} sets separate_vocabs, which is not supported; use "
            "another model."
        )
    # The config holds only what selects the tokenizer's class, since an adapter's folder has no
    # config.json to read.
    chosen_by = {"name_or_path": name, "tokenizer_class": config.get("tokenizer_class")}
    if config.get("model_type") in transformers.CONFIG_MAPPING:
        auto_config = transformers.AutoConfig.for_model(config["model_type"], **chosen_by)
    else:
        auto_config = transformers.PreTrainedConfig(**chosen_by)
    listed = {} if "added_tokens_decoder" in settings else _listed_special_tokens(folder)
    # mBART-50's class fails on a saved source language that a fine-tune added.
    language = settings.get("src_lang") if str(named).startswith("MBart50") else None
    changes = listed | ({"src_lang": "en_XX"} if language else {})
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            folder, config=auto_config, trust_remote_code=False, local_files_only=True, **changes
        )
    except Exception:
        _raise_if_a_file_is_damaged(folder)
        raise
    if language:
        tokenizer.init_kwargs["src_lang"] = language
    if tokenizer.is_fast and type(tokenizer.backend_tokenizer.model).__name__ == "Unigram":
        _restore_sentencepiece(tokenizer.backend_tokenizer, folder)
    return tokenizer


def _import_transformers() -> ModuleType:
    """Imports transformers, and silences three warnings that do not apply.

    They say that torch is missing, that a ByT5 input ends in EOS, and that Marian's tokenizer lacks
    a normalizer, which it never calls.
    """
    warnings.filterwarnings("ignore", "Recommended: pip install sacremoses", module="transformers")
    warnings.filterwarnings("ignore", "This sequence already has", module="transformers")
    logging.getLogger("transformers").addFilter(_is_not_about_torch)
    try:
        import transformers
    finally:
        logging.getLogger("transformers").removeFilter(_is_not_about_torch)
    return transformers


def _is_not_about_torch(record: logging.LogRecord) -> bool:
    return "PyTorch" not in record.getMessage()


def _listed_special_tokens(folder: Path) -> Json:
    """CodeT5's special_tokens_map.json lists tokens as dicts, which transformers 5 fails on."""
    from tokenizers import AddedToken

    key = "additional_special_tokens"
    path = folder / _SPECIAL_TOKENS
    tokens = read_json(path).get(key) if path.exists() else None
    if not (tokens and all(isinstance(token, dict) for token in tokens)):
        return {}
    return {key: [AddedToken(**token | {"special": True}) for token in tokens]}


def _restore_sentencepiece(backend: Any, folder: Path) -> None:
    """transformers takes every T5 vocabulary for a unigram model without byte tokens.

    Restores the vocabulary that the model was trained with: mT5's has byte tokens, some are BPE.
    """
    from tokenizers import decoders, models
    from transformers.tokenization_utils_base import generate_merges

    has_bytes = backend.model.token_to_id("<0x00>") is not None
    is_bpe = False
    if not (folder / "tokenizer.json").exists() and (folder / _SPIECE).exists():
        trainer = parse_model((folder / _SPIECE).read_bytes()).trainer_spec
        is_bpe = trainer.model_type == trainer.BPE
    if not (has_bytes or is_bpe):
        return
    stored = json.loads(backend.to_str())["model"]
    scored = [tuple(entry) for entry in stored["vocab"]]
    unknown = stored["unk_id"]
    if is_bpe:
        ids = {piece: token for token, (piece, _) in enumerate(scored)}
        options = {"unk_token": scored[unknown][0], "fuse_unk": True, "byte_fallback": has_bytes}
        backend.model = models.BPE(ids, generate_merges(ids), **options)
    else:
        backend.model = models.Unigram(scored, unknown, byte_fallback=True)
    if has_bytes and "ByteFallback" not in repr(backend.decoder):
        backend.decoder = decoders.Sequence([backend.decoder, decoders.ByteFallback()])


def _raise_if_a_file_is_damaged(folder: Path) -> None:
    """transformers' errors do not say which file they are about."""
    for filename in ("tokenizer.json", "vocab.json", *_OPTIONAL_FILES[:2]):
        if (folder / filename).exists():
            read_json(folder / filename)
    for path in (*folder.glob("*.model"), *folder.glob("*.spm")):
        try:
            parse_model(path.read_bytes())
        except Exception as error:  # Protobuf's has no narrower public class.
            raise damaged(path, error) from error
