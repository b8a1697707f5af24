"""`speculative.load`: from names to a generator, with the cheap checks first."""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax

from speculative import options
from speculative.checkpoints.huggingface import Checkpoint
from speculative.checkpoints.known import best_draft
from speculative.checkpoints.placement import load_network
from speculative.checkpoints.tokenizer import Tokenizer, read_tokenizer
from speculative.decoding.protocols import Drafter
from speculative.drafters.copy import CopyDrafter, CopyOr
from speculative.drafters.external import ExternalDrafter
from speculative.drafters.model import ModelDrafter
from speculative.drafters.ngram import NgramDrafter
from speculative.drafters.ngram_table import NgramTable
from speculative.drafters.random import RandomDrafter
from speculative.errors import Error
from speculative.generator import Generator
from speculative.kernels import choose_backend
from speculative.models.network import Network
from speculative.running.costs import draft_cost

Name = str | os.PathLike[str]


def load(
    target: Name,
    draft: Name | Drafter | None = "auto",
    *,
    kernels: str = "auto",
    dtype: str | None = None,
    vocabulary: Name | None = None,
) -> Generator:
    """Loads a target and its drafter.

    Args:
        target: A Hugging Face name or folder.
        draft: The same, or "none", "copy", "random", an n-gram file, "MODEL+copy" or a drafter
            object. "auto" is the best draft known for the target, else "copy".
        kernels: "auto", "native" or "xla".
        dtype: The target's precision: "float32" (default on a CPU) or "bfloat16" (elsewhere).
        vocabulary: A SentencePiece model or tokenizer.json, in place of the target's own.
    """
    return next(load_each(target, [draft], kernels=kernels, dtype=dtype, vocabulary=vocabulary))


def load_each(
    target: Name,
    drafts: Sequence[Name | Drafter | None],
    *,
    kernels: str = "auto",
    dtype: str | None = None,
    vocabulary: Name | None = None,
) -> Iterator[Generator]:
    """A generator for each draft, all sharing one copy of the target."""
    options.require_choice("kernels", kernels, options.KERNELS)
    if dtype is not None:
        options.require_choice("dtype", dtype, options.DTYPES)
    checkpoint, tokenizer = open_target(target, vocabulary)
    makers = [open_draft(draft, checkpoint, tokenizer) for draft in drafts]
    network = load_network(checkpoint, choose_backend(kernels, dtype, jax.default_backend()))
    for make_drafter in makers:
        yield Generator(network, make_drafter(network), tokenizer)


def open_target(target: Name, vocabulary: Name | None) -> tuple[Checkpoint, Tokenizer | None]:
    checkpoint = Checkpoint(_as_name("target", target))
    if vocabulary is None:
        return checkpoint, checkpoint.tokenizer
    path = Path(_as_name("vocabulary", vocabulary)).expanduser()
    if not os.path.isfile(path):
        raise Error(f"vocabulary {path} is not a file; name a spiece.model or a tokenizer.json.")
    return checkpoint, read_tokenizer(path)


def open_draft(
    draft: Name | Drafter | None, target: Checkpoint, tokenizer: Tokenizer | None
) -> Callable[[Network], Drafter | None]:
    """Checks a draft against the target, and returns what builds it once the target is loaded."""
    if draft is not None and not isinstance(draft, str | os.PathLike):
        external = ExternalDrafter.adopt(draft)
        return lambda network: external
    name = "none" if draft is None else _as_name("draft", draft)
    if name == "auto":
        name = best_draft(target.name)
    simple = {"none": None, "copy": CopyDrafter(), "random": RandomDrafter()}
    if name in simple:
        return lambda network: simple[name]
    if name.endswith("+copy"):
        other = name.removesuffix("+copy")
        if other in ("", "auto", "none", "copy") or other.endswith("+copy"):
            raise Error(f"draft is {name!r}; put a model or an n-gram file before +copy.")
        make_other: Any = open_draft(other, target, tokenizer)
        return lambda network: CopyOr(make_other(network))
    if os.path.isfile(path := os.path.expanduser(name)):
        table = NgramTable.load(Path(path))
        _require_same_vocabulary(name, table.vocabulary, target, tokenizer)
        return lambda network: NgramDrafter.from_table(table)
    if name in ("unigram", "bigram") or name.endswith((".npz", ".ngram")):
        raise Error(f"There is no n-gram file {name}; make one with `speculative ngram`.")
    return _open_model_draft(Checkpoint(name), target, tokenizer)


def _open_model_draft(
    draft: Checkpoint, target: Checkpoint, tokenizer: Tokenizer | None
) -> Callable[[Network], Drafter]:
    if draft.tokenizer is not None:
        _require_same_vocabulary(draft.name, draft.tokenizer.fingerprint, target, tokenizer)
    if draft.config.decoder_only != target.config.decoder_only:
        raise Error(
            f"Only one of the draft {draft.name} and the target {target.name} has an encoder; "
            "choose a draft of the target's family."
        )
    draft.locate_weights()

    def make(network: Network) -> Drafter:
        is_target = draft.name == target.name
        model = network if is_target else load_network(draft, network.backend, as_draft=True)
        return ModelDrafter(model, draft_cost(model, network))

    return make


def _require_same_vocabulary(
    draft: str, fingerprint: str, target: Checkpoint, tokenizer: Tokenizer | None
) -> None:
    if tokenizer is not None and fingerprint != tokenizer.fingerprint:
        raise Error(
            f"The draft {draft} has another tokenizer than the target {target.name}; choose a "
            "draft with the same vocabulary, or copy."
        )


def _as_name(option: str, value: Any) -> str:
    is_name = isinstance(value, str | os.PathLike) and bool(os.fspath(value))
    options.require(option, value, is_name, "a name or a path")
    return os.fspath(value)
