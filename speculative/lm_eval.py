"""A back end for lm-evaluation-harness. It tokenizes, cuts and stops as the `hf` back end does."""

import contextlib
import copy
import dataclasses
import types
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from speculative.engine.request import Prompt, Request
from speculative.errors import Error, logger, require_extra
from speculative.generator import load_generators
from speculative.io import progress
from speculative.loading.huggingface import HuggingFaceCheckpoint
from speculative.loading.target import Target
from speculative.options import DECLARATIONS, LOAD_DECLARATIONS, LoadOptions, Options
from speculative.options.validation import require, require_whole, suggestion
from speculative.text.chat import Conversation
from speculative.text.tokenizer import SENTINEL

require_extra("lm-eval", "The back end for lm-evaluation-harness", "lm_eval")

# Importing from `lm_eval.models` also registers the harness's own back ends, which the harness
# would skip once ours is registered.
from lm_eval import utils  # noqa: E402
from lm_eval.api.instance import Instance  # noqa: E402
from lm_eval.api.model import TemplateLM  # noqa: E402
from lm_eval.api.registry import register_model  # noqa: E402
from lm_eval.models.utils import (  # noqa: E402
    normalize_gen_kwargs,
    postprocess_generated_text,
    resolve_max_length,
)

_LOADING = ("target", "draft", *LOAD_DECLARATIONS)
_DECODING = ("gamma", "draft_nodes", "verifier", "lenience", "seed", "generation_config")
_PROMPTING = ("max_length", "add_bos_token", "chat_template_kwargs")
_THINKING = ("enable_thinking", "think_end_token")
_LANGUAGES = ("source_lang", "target_lang")
_SAMPLING = ("top_k", "top_p", "min_p")
_OUR_NAMES = {
    each.transformers_name: name for name, each in DECLARATIONS.items() if each.transformers_name
}
_DEFAULT_TOP_K = 50  # transformers'.
_WINDOW = 256  # Pairs that are scored between two updates of the harness's cache.

_Pair = tuple[list[int], list[int]]  # A context and its continuation.


@register_model("speculative")
class SpeculativeLM(TemplateLM):
    """docs/evaluation.md lists the `model_args`. The named parameters are the harness's flags."""

    def __init__(
        self,
        batch_size: int | str | None = None,
        max_batch_size: int | None = None,
        device: str | None = None,
        trust_remote_code: bool = False,  # Set for a data set's sake. No model's code is ever run.
        **model_args: Any,
    ) -> None:
        super().__init__()
        _check_model_args(model_args)
        self._decoding = {name: model_args[name] for name in _DECODING if name in model_args}
        self._languages = {name: model_args.get(name) for name in _LANGUAGES}
        self._template_kwargs = model_args.get("chat_template_kwargs")
        self._add_bos_token = model_args.get("add_bos_token")
        self._batch_size = _batch_size(batch_size, max_batch_size)
        checked = {"batch_size": self._batch_size, "chat_template_kwargs": self._template_kwargs}
        Options.check_given(self._decoding | self._languages | checked | {"chat": True})
        _check_device(device)
        self._enable_thinking, end = map(model_args.get, _THINKING)
        self._think_end = int(end) if isinstance(end, str) and end.isdecimal() else end
        self._has_dropped_system = False

        target = Target.open(model_args["target"], LoadOptions.among(model_args))
        if target.tokenizer is None:
            raise Error("The target has no tokenizer; name one with vocabulary.")
        self.tokenizer = target.tokenizer
        config = target.checkpoint.config
        for name, code in self._languages.items():
            if code is not None:
                self.tokenizer.languages.id_of(name, code)
        self.backend = "seq2seq" if config.has_encoder else "causal"
        self.max_length = model_args.get("max_length", _context_length(target))
        require_whole("max_length", self.max_length, 1, config.max_positions)
        draft = model_args.get("draft", "auto")
        (self.generator,) = load_generators(target, [draft], LoadOptions.among(model_args))

    @property
    def eot_token_id(self) -> int:
        eos = self.tokenizer.eos
        return self.generator.target.special.eos if eos is None else eos

    @property
    def prefix_token_id(self) -> int:
        return self.eot_token_id if self.tokenizer.bos is None else self.tokenizer.bos

    @property
    def tokenizer_name(self) -> str:
        return self.generator.source.checkpoint.name.replace("/", "__")

    def get_model_info(self) -> dict[str, Any]:
        """For the harness's results file."""
        generator = self.generator
        revision = generator.source.checkpoint.revision
        dtype = generator.target.backend.dtype
        return {"model_sha": revision or "", "model_dtype": dtype}

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        if add_special_tokens is None:  # A chat template may have written the BOS.
            has_bos = string.startswith(self.tokenizer.pieces[self.prefix_token_id])
            add_special_tokens = not has_bos and self._add_bos_token is not False
        if not add_special_tokens:
            return self.tokenizer.encode(string)
        tokens = self.tokenizer.encode_input(string)
        bos = self.tokenizer.bos
        if self.tokenizer.languages.ids:
            return self.tokenizer.languages.mark(tokens, *self._languages.values())
        if self._add_bos_token and bos is not None and tokens[:1] != [bos]:
            return [bos, *tokens]
        return tokens

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        variables = {**(self._template_kwargs or {})}
        variables["continue_final_message"] = not add_generation_prompt
        if self._enable_thinking is not None:
            variables["enable_thinking"] = self._enable_thinking
        try:
            return self.tokenizer.render_chat(Conversation.parse(chat_history, variables))
        except Error as error:
            others = [message for message in chat_history if message["role"] != "system"]
            if len(others) == len(chat_history):
                raise
            text = self.tokenizer.render_chat(Conversation.parse(others, variables))
            if not self._has_dropped_system:
                self._has_dropped_system = True
                logger.warning("System messages are left out, as by the hf back end. %s", error)
            return text

    def _loglikelihood_tokens(
        self, requests: list[tuple[tuple[str, str], list[int], list[int]]], **_: Any
    ) -> list[tuple[float, bool]]:
        if self._enable_thinking:
            raise Error("A likelihood leaves no room to think; leave enable_thinking out.")
        found = {}
        for number, answer in self._scored([request[1:] for request in requests]):
            found[number] = answer
            self.cache_hook.add_partial("loglikelihood", requests[number][0], answer)
        return [found[number] for number in range(len(requests))]

    def loglikelihood_rolling(
        self, requests: list[Instance], disable_tqdm: bool = False
    ) -> list[float]:
        owners = []
        windows = []
        for number, request in enumerate(requests):
            tokens = self.tok_encode(request.args[0])
            for window in utils.get_rolling_token_windows(
                tokens, self.prefix_token_id, self.max_length, context_len=1
            ):
                owners.append(number)
                windows.append(utils.make_disjoint_window(window))
        totals = [0.0] * len(requests)
        unscored = np.bincount(owners)
        for window, (total, _) in self._scored(windows):
            number = owners[window]
            totals[number] += total
            unscored[number] -= 1
            if not unscored[number]:
                arguments = requests[number].args
                self.cache_hook.add_partial("loglikelihood_rolling", arguments, totals[number])
        return totals

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        alike: dict[str, dict[int, str]] = {}
        for number, request in enumerate(requests):
            alike.setdefault(repr(request.args[1]), {})[number] = request.args[0]
        # All are checked before any is decoded, so that a bad setting loses no work.
        groups = [self._requests(each, requests[min(each)].args[1]) for each in alike.values()]
        texts = [""] * len(requests)
        with progress.bar("Decoding", len(requests), shown=not disable_tqdm) as advance:
            for group in groups:
                with contextlib.closing(self.generator.shared_scheduler.complete(group)) as done:
                    for request in done:
                        number = request.prompt.index
                        texts[number] = text = self._text(request)
                        self.cache_hook.add_partial("generate_until", requests[number].args, text)
                        advance()
        return texts

    def _scored(self, pairs: Sequence[_Pair]) -> Iterator[tuple[int, tuple[float, bool]]]:
        """Yields each pair's index and score, batching pairs of similar length or one context."""
        fitted = [self._truncated_pair(*pair) for pair in pairs]

        def longest_first(number: int) -> tuple:
            prompt, continuation = fitted[number]
            return -len(prompt.tokens), prompt.tokens, -len(continuation)

        order = sorted(range(len(pairs)), key=longest_first)
        with progress.bar("Scoring", len(pairs)) as advance:
            for first in range(0, len(order), _WINDOW):
                numbers = order[first : first + _WINDOW]
                scores = self.generator.scores([fitted[n] for n in numbers], self._batch_size)
                for number, score in zip(numbers, scores, strict=True):
                    yield number, (score.total, score.is_greedy)
                advance(len(numbers))

    def _truncated_pair(
        self, context: list[int], continuation: list[int]
    ) -> tuple[Prompt, list[int]]:
        """Fits a pair into `max_length` by dropping the start of its context."""
        room = self.max_length
        if len(continuation) > room:
            raise Error(
                f"A continuation has {len(continuation)} tokens, and max_length is {room}; raise "
                "that in model_args, or use a model with a longer context."
            )
        if self.backend == "causal":
            room -= len(continuation) - 1  # The last token is never read.
        prompt = Prompt(
            0, self._truncate_left(context, room) or [self.prefix_token_id], len(context) > room
        )
        if (code := self._languages["target_lang"]) is None:
            return prompt, continuation
        # As in `score`, the decoder reads the language first.
        special = self.generator.target.special.in_language(self.tokenizer.languages, code)
        first = [] if special.forced_first is None else [special.forced_first]
        return prompt._replace(start=special.start), [*first, *continuation]

    def _truncate_left(self, tokens: list[int], room: int) -> list[int]:
        """Keeps the last tokens, and a leading language code if there is one."""
        if len(tokens) <= room:
            return tokens
        kept = int(self.tokenizer.languages.is_code(tokens[0]))
        return tokens[:kept] + tokens[len(tokens) - room + kept :]

    def _context(self, text: str, options: Options) -> list[int]:
        if not (self.tokenizer.languages.ids or options.source_lang):
            return self.tok_encode(text)
        languages = Options(source_lang=options.source_lang, target_lang=options.target_lang)
        return list(self.generator.input_processor.read(0, text, languages, "A context").tokens)

    def _requests(self, contexts: dict[int, str], gen_kwargs: dict[str, Any]) -> list[Request]:
        """The requests, longest first, which is the order in which the scheduler takes them."""
        given = dict(normalize_gen_kwargs(gen_kwargs))
        new_tokens = given.pop("max_gen_toks")
        total = given.pop("max_length", None)
        is_causal = self.backend == "causal"
        room = self.max_length - new_tokens * is_causal
        require_whole("max_gen_toks", new_tokens, 1, self.max_length - 1 if is_causal else 2**29)
        if total is not None:
            require_whole("max_length in gen_kwargs", total, 2)
        shared = self._options(given)
        requests = []
        for number, context in contexts.items():
            tokens = self._truncate_left(self._context(context, shared), room)
            # `hf` limits the whole sequence, so an encoder-decoder also gets its input's length.
            limit = (total or len(tokens) + new_tokens) - (len(tokens) if is_causal else 1)
            if limit < 1:
                raise Error(
                    f"The max_length in gen_kwargs is {total}, which counts a prompt's "
                    f"{len(tokens)} tokens too; set max_gen_toks in its place."
                )
            least = min(shared.min_new_tokens, limit)
            options = dataclasses.replace(shared, max_new_tokens=limit, min_new_tokens=least)
            prompt = self.generator.input_processor.prompt(number, tokens, options)
            requests.append(Request(prompt, options))
        return sorted(requests, key=lambda request: -len(request.prompt.tokens))

    def _options(self, given: dict[str, Any]) -> Options:
        """Converts a task's generation_kwargs from transformers' names. Lengths are set later."""
        source = self.generator.source
        samples = given.pop("do_sample")
        for name in given.keys() & {"chat", "chat_template_kwargs"}:  # The text is rendered by now.
            raise Error(
                f"gen_kwargs has no {name}; use --apply_chat_template, and give "
                "chat_template_kwargs in --model_args."
            )
        until = [text for text in given.pop("until") if text]
        # With `chat`, the tokenizer's EOS ends an output even if the model's config omits it.
        keywords = {"chat": True, "beam_search": "transformers", "batch_size": self._batch_size}
        if samples:  # The harness's --seed has seeded NumPy.
            top_k = source.checkpoint.generation_config.get("top_k", _DEFAULT_TOP_K)
            keywords |= {"top_k": top_k, "seed": int(np.random.randint(2**31))}
        else:
            given = {name: value for name, value in given.items() if name not in _SAMPLING}
        given["temperature"] = float(given.get("temperature", samples))
        keywords |= self._decoding | self._languages
        keywords |= {_OUR_NAMES.get(k, k): v for k, v in given.items()}
        if keywords.setdefault("num_return_sequences", 1) != 1:
            raise Error("The harness takes one output; use repeats, not num_return_sequences.")
        options = source.options(keywords | {"max_new_tokens": 2**30})
        return dataclasses.replace(options, stop=[*options.stop, *until])

    def _text(self, request: Request) -> str:
        """The text between any thinking and a stop string, without special tokens or sentinels."""
        tokenizer = self.tokenizer
        until = list(request.options.stop)
        output = list(request.completions[0].tokens)
        end = self._think_end
        if isinstance(end, int) and end in output:
            output = output[len(output) - output[::-1].index(end) :]
        known = (token for token in output if token < tokenizer.size)
        tokens = [
            token
            for token in known
            if token != self.eot_token_id and not SENTINEL.search(tokenizer.pieces[token])
        ]
        if isinstance(end, int):
            return postprocess_generated_text(tokenizer.decode(tokens).lstrip(), until, None)
        return postprocess_generated_text(tokenizer.decode(tokens), until, end)


def _check_model_args(model_args: dict[str, Any]) -> None:
    known = (*_LOADING, *_DECODING, *_PROMPTING, *_THINKING, *_LANGUAGES)
    for name in model_args.keys() - known:
        remedy = suggestion(name, known)
        if name == "pretrained":
            remedy = "name the model with target."
        elif name == "chat_template_args":
            remedy = "give those as chat_template_kwargs."
        elif name in DECLARATIONS:
            remedy = "give it in --gen_kwargs."
        raise Error(f"model_args has no {name}; {remedy}")
    if "target" not in model_args:
        raise Error("No target was named; add --model_args target=google/flan-t5-base.")
    LoadOptions.among(model_args)
    for name in ("add_bos_token", "enable_thinking"):
        value = model_args.get(name)
        require(name, value, value in (None, True, False), "True or False")
    end = model_args.get("think_end_token")
    require("think_end_token", end, type(end) in (str, int, type(None)), "text or a token's id")
    if model_args.get("enable_thinking") and end is None:
        raise Error("enable_thinking needs the end of the thinking; add think_end_token=</think>.")


def _batch_size(given: int | str | None, most: int | None) -> Any:
    """The harness passes 1 where the user named no size, so 1 leaves the choice to us."""
    if given is None or str(given) == "1" or str(given).startswith("auto"):
        return most
    return int(given) if str(given).isdecimal() else given


def _check_device(device: str | None) -> None:
    """The harness passes cuda:0 where the user named no device."""
    platform = jax.default_backend().replace("gpu", "cuda")
    if device not in (None, "cuda:0", platform):
        raise Error(
            f"device is {device}, but JAX runs on {platform}; leave device out, and choose with "
            "JAX_PLATFORMS or CUDA_VISIBLE_DEVICES."
        )


def _context_length(target: Target) -> int:
    """The context length by the harness's rule: from transformers' config, then the tokenizer."""
    checkpoint = target.checkpoint
    tokenizer = target.tokenizer
    config = None
    length = types.SimpleNamespace(model_max_length=tokenizer and tokenizer.max_length)
    if isinstance(checkpoint, HuggingFaceCheckpoint):
        import transformers  # The tokenizer's thread has finished importing it by now.

        config = transformers.AutoConfig.for_model(**copy.deepcopy(checkpoint.config_json))
    return min(resolve_max_length(config, length), checkpoint.config.max_positions)
