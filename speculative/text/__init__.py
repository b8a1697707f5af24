"""Text to token ids and back."""

import os

from speculative.errors import Error
from speculative.formats.hub import ModelFiles, damaged
from speculative.formats.training_run import trainer_model
from speculative.io.storage import is_remote, read_file
from speculative.text.auto_tokenizer import file_tokenizer, folder_tokenizer
from speculative.text.sentence_piece import SentencePiece
from speculative.text.tokenizer import Tokenizer

__all__ = ["SentencePiece", "Tokenizer", "folder_tokenizer", "read_tokenizer"]

_CHOICES = "name a spiece.model, a tokenizer.json, a model's folder or its Hugging Face name."


def read_tokenizer(location: str, has_encoder: bool = True) -> Tokenizer:
    """A SentencePiece model, a tokenizer.json, or the tokenizer of a Hugging Face model."""
    path = os.path.expanduser(location)
    is_file = os.path.isfile(path) or is_remote(path) or path.endswith((".model", ".json"))
    if os.path.isdir(path) or not is_file:
        files = ModelFiles(trainer_model(location))
        if tokenizer := folder_tokenizer(files, files.read_json("config.json") or {}):
            return tokenizer
        raise Error(f"vocabulary {location} has no tokenizer; {_CHOICES}")
    if (content := read_file(location)) is None:
        raise Error(f"vocabulary {location} is not a file; {_CHOICES}")
    if location.endswith(".json"):
        return file_tokenizer(content, location)
    try:
        return SentencePiece(content, has_encoder)
    except Exception as error:  # Protobuf and SentencePiece share no narrower class.
        raise damaged(location, error) from error
