"""Loads transformers' tokenizers, without torch and without running a folder's own code."""

import json
import logging
import warnings
from pathlib import Path
from types import ModuleType
from typing import Any

from speculative.checkpoints.hub import Json, ModelFiles, damaged, read_json
from speculative.errors import Error
from speculative.text.sentence_piece import parse_model

BYT5 = "ByT5Tokenizer"  # It needs no file of pieces.
_SETTINGS = "tokenizer_config.json"
_SPECIAL_TOKENS = "special_tokens_map.json"
_SPIECE = "spiece.model"
_OLDER_VOCABULARIES = (_SPIECE, "tokenizer.model", "vocab.json", "merges.txt")
_OPTIONAL_FILES = (
    _SPECIAL_TOKENS,
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
)
_REMEDY = "or name a tokenizer.json with vocabulary"
_FIRST_BYTE_PIECE = "<0x00>"


def fetch(files: ModelFiles) -> Path | None:
    """The folder with the tokenizer's files, if there are any.

    transformers would make up a vocabulary of a few tokens for a folder that has none.
    """
    settings = files.find(_SETTINGS)
    if whole := files.find("tokenizer.json"):
        found = [whole]
    else:
        found = [path for path in map(files.find, _OLDER_VOCABULARIES) if path]
        if {path.name for path in found} in ({"vocab.json"}, {"merges.txt"}):
            raise Error(f"{files.name} needs vocab.json and merges.txt; copy both, {_REMEDY}.")
    if not found and settings and read_json(settings).get("tokenizer_class") == BYT5:
        found = [settings]
    for filename in _OPTIONAL_FILES if found else ():
        files.find(filename)
    return found[0].parent if found else None


def from_folder(folder: Path, name: str, config: Json) -> Any:
    transformers = _import_transformers()
    settings = read_json(folder / _SETTINGS) if (folder / _SETTINGS).exists() else {}
    named = settings.get("tokenizer_class") or config.get("tokenizer_class")
    known = transformers.models.auto.tokenization_auto.tokenizer_class_from_name
    if named and not (known(named) or known(named.removesuffix("Fast"))):
        raise Error(
            f"The tokenizer of {name} is a {named}, which transformers does not have, and a "
            f"folder's own code is never run; use another model, {_REMEDY}."
        )
    # Only what chooses the tokenizer's class. An adapter's folder has no config.json to read.
    chosen_by = {"name_or_path": name, "tokenizer_class": config.get("tokenizer_class")}
    if config.get("model_type") in transformers.CONFIG_MAPPING:
        choice = transformers.AutoConfig.for_model(config["model_type"], **chosen_by)
    else:
        choice = transformers.PreTrainedConfig(**chosen_by)
    listed = {} if "added_tokens_decoder" in settings else _listed_special_tokens(folder)
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            folder, config=choice, trust_remote_code=False, local_files_only=True, **listed
        )
    except Exception:
        _name_a_damaged_file(folder)
        raise
    if tokenizer.is_fast and type(tokenizer.backend_tokenizer.model).__name__ == "Unigram":
        _restore_sentencepiece(tokenizer.backend_tokenizer, folder)
    return tokenizer


def from_json(content: bytes) -> Any:
    import tokenizers

    backend = tokenizers.Tokenizer.from_str(content.decode("utf-8-sig"))
    return _import_transformers().TokenizersBackend(tokenizer_object=backend)


def _import_transformers() -> ModuleType:
    """Without its remarks that torch is missing, and that a ByT5 input ends in EOS."""
    warnings.filterwarnings("ignore", "This sequence already has", module="transformers")

    def is_about_more_than_torch(record: logging.LogRecord) -> bool:
        return "PyTorch" not in record.getMessage()

    log = logging.getLogger("transformers")
    log.addFilter(is_about_more_than_torch)
    try:
        import transformers
    finally:
        log.removeFilter(is_about_more_than_torch)
    return transformers


def _listed_special_tokens(folder: Path) -> Json:
    """CodeT5's map of special tokens lists them with their flags, which transformers 5 fails on."""
    from tokenizers import AddedToken

    key, path = "additional_special_tokens", folder / _SPECIAL_TOKENS
    tokens = read_json(path).get(key) if path.exists() else None
    if not (tokens and all(isinstance(token, dict) for token in tokens)):
        return {}
    return {key: [AddedToken(**token | {"special": True}) for token in tokens]}


def _restore_sentencepiece(backend: Any, folder: Path) -> None:
    """transformers takes every T5 vocabulary for a unigram model without byte tokens.

    A model was trained with the real one: mT5's has byte tokens, and some are BPE.
    """
    from tokenizers import decoders, models
    from transformers.tokenization_utils_base import generate_merges

    has_bytes = backend.model.token_to_id(_FIRST_BYTE_PIECE) is not None
    is_bpe = False
    if not (folder / "tokenizer.json").exists() and (folder / _SPIECE).exists():
        trainer = parse_model((folder / _SPIECE).read_bytes()).trainer_spec
        is_bpe = trainer.model_type == trainer.BPE
    if not (has_bytes or is_bpe):
        return
    stored = json.loads(backend.to_str())["model"]
    scored, unknown = [tuple(entry) for entry in stored["vocab"]], stored["unk_id"]
    if is_bpe:
        ids = {piece: token for token, (piece, _) in enumerate(scored)}
        options = {"unk_token": scored[unknown][0], "fuse_unk": True, "byte_fallback": has_bytes}
        backend.model = models.BPE(ids, generate_merges(ids), **options)
    else:
        backend.model = models.Unigram(scored, unknown, byte_fallback=True)
    if has_bytes and "ByteFallback" not in repr(backend.decoder):
        backend.decoder = decoders.Sequence([backend.decoder, decoders.ByteFallback()])


def _name_a_damaged_file(folder: Path) -> None:
    """transformers' errors do not say which file they are about."""
    for filename in ("tokenizer.json", "vocab.json", *_OPTIONAL_FILES[:2]):
        if (folder / filename).exists():
            read_json(folder / filename)
    for path in folder.glob("*.model"):
        try:
            parse_model(path.read_bytes())
        except Exception as error:  # Protobuf's has no narrower public class.
            raise damaged(path, error) from error
