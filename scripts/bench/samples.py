"""The same shuffled sentences, articles and chat prompts for every measurement."""

import argparse
import random
import shutil
from pathlib import Path

import numpy as np

from speculative.io import cache
from speculative.io.inputs import Column, read_rows
from speculative.loading.names import open_checkpoint
from speculative.models.bart import BartConfig
from speculative.reproduction.setting import DIALOG_TOKENS, chat_prompts

TASKS = {
    "translation": ("en", "translate English to German: "),
    "summarization": ("article", "summarize: "),
}
CHAT = "chat"
INPUT_TOKENS = 512  # Articles are cut to this, as in T5's own evaluation.
_PERTURBATION = 0.01  # Of each weight.


def add_arguments(parser: argparse.ArgumentParser, sentences: int, articles: int) -> None:
    parser.add_argument("--target", default="google-t5/t5-large")
    parser.add_argument("--wmt", metavar="FILE", help="JSON Lines with the field `en`")
    parser.add_argument("--cnn", metavar="FILE", help="JSON Lines with the field `article`")
    parser.add_argument("--sentences", type=int, default=sentences)
    parser.add_argument("--articles", type=int, default=articles)
    parser.add_argument("--prompts", type=int, default=0, help="model-written, for a chat model")
    parser.add_argument("--skip", type=int, default=0, help="rows to pass over, for tuning")


def is_entered(name: str, arguments: argparse.Namespace) -> bool:
    return name not in arguments.without and name in (arguments.only or [name])


def limit_of(task: str) -> int:
    return DIALOG_TOKENS if task == CHAT else 256


def shuffled(path: str, field: str) -> list[str]:
    texts = [str(row.contents[0]) for row in read_rows([Column(path, field)])]
    random.Random(0).shuffle(texts)
    return texts


def takes_prefix(target: str) -> bool:
    """BART and its relatives are each tuned for one task."""
    return not isinstance(open_checkpoint(target).config, BartConfig)


def by_task(arguments: argparse.Namespace) -> dict[str, list[str]]:
    """The inputs of each task whose file was given, with their prefixes."""
    has_prefix = takes_prefix(arguments.target)
    files = [(arguments.wmt, arguments.sentences), (arguments.cnn, arguments.articles)]
    tasks = {
        task: [
            prefix * has_prefix + text for text in shuffled(path, field)[arguments.skip :][:count]
        ]
        for (task, (field, prefix)), (path, count) in zip(TASKS.items(), files, strict=True)
        if path and count
    }
    if arguments.prompts:
        prompts = random.Random(0).sample(chat_prompts(), len(chat_prompts()))
        tasks[CHAT] = prompts[arguments.skip :][: arguments.prompts]
    if not tasks:
        raise SystemExit("There is nothing to decode; give --wmt FILE, --cnn FILE or --prompts N.")
    if not all(tasks.values()):
        raise SystemExit(f"--skip {arguments.skip} leaves nothing to decode.")
    return tasks


def perturbed(name: str) -> str:
    """A folder that stands in for a fine-tune of that hub model. It is made once."""
    import huggingface_hub
    from safetensors.numpy import load_file, save_file

    folder = cache.folder("benchmark") / f"perturbed-{Path(name).name}"
    if not folder.is_dir():
        files = ["config.json", "*token*.json", "spiece.model", "model.safetensors"]
        source = Path(huggingface_hub.snapshot_download(name, allow_patterns=files))
        partial = folder.with_suffix(".partial")
        ignored = shutil.ignore_patterns("*.safetensors")
        shutil.copytree(source, partial, ignore=ignored, dirs_exist_ok=True)
        tensors = load_file(source / "model.safetensors")
        rng = np.random.default_rng(0)
        for weights in tensors.values():
            weights *= 1 + _PERTURBATION * rng.standard_normal(weights.shape, np.float32)
        save_file(tensors, partial / "model.safetensors", {"format": "pt"})
        partial.rename(folder)
    return str(folder)
