"""The student trains until the time is up, and the best is saved."""

import functools
import itertools
import math
from collections.abc import Callable

import numpy as np

from speculative.distillation.batches import (
    batches,
    choose_shapes,
    compiles_slowly,
    held_out_shapes,
)
from speculative.distillation.scores import Figures
from speculative.distillation.train_step import Objective, Trainer
from speculative.distillation.vocabulary import fit_vocabulary
from speculative.distillation.workspace import Workspace
from speculative.distillation.writing import Writer
from speculative.errors import Error, logger
from speculative.loading.checkpoint import Checkpoint
from speculative.loading.distilled import DraftManifest

_MOST_PASSES = 16  # A run with few inputs ends early, after this many passes over the examples.
_FEWEST_STEPS = 200  # A run takes this many steps before it may end early.
# After this share of those passes the target writes more. If it cannot, the rest of them let the
# learning rate decay.
_USED_UP = 0.5
_WARM_UP_STEPS = 20
_SAMPLE, _STATE_SAMPLE = 1024, 64  # Examples whose lengths, and whose states, are looked at.
_VOCABULARY_SAMPLE = 20_000
_SECONDS_FOR_A_SHAPE, _MOST_SHAPES = 150, 4  # More shapes pad less, but each must be compiled.
_PAUSE_SECONDS, _PAUSE_SHARE = 20, 1 / 30  # The least time between pauses, and their share of it.


class _Pause:
    """Work between steps, which is due seldom enough to take little of the time."""

    def __init__(self, workspace: Workspace, seconds: float = 0.0) -> None:
        self._workspace = workspace
        self._ended = workspace.seconds
        self.seconds = seconds

    @property
    def is_due(self) -> bool:
        since = self._workspace.seconds - self._ended
        return since > max(_PAUSE_SECONDS, self.seconds / _PAUSE_SHARE)

    def run(self, work: Callable[[], None]) -> None:
        began = self._workspace.seconds
        work()
        self._ended = self._workspace.seconds
        self.seconds = self._ended - began


class Training:
    def __init__(
        self,
        objective: Objective,
        target: Checkpoint,
        workspace: Workspace,
        writer: Writer,
        deadline: float,
    ) -> None:
        self._objective = objective
        self._target = target
        self._workspace = workspace
        self._writer = writer
        self._deadline = deadline
        examples = workspace.examples
        done = workspace.progress
        self._held_out = list(examples.every("held_out"))
        self._tensors = objective.student.initial(self._held_out[:_STATE_SAMPLE])
        shapes = np.clip((deadline - workspace.seconds) // _SECONDS_FOR_A_SHAPE, 1, _MOST_SHAPES)
        sample = itertools.islice(examples.every(), _SAMPLE)
        replicas = objective.backend.replicas
        self._shapes = choose_shapes(sample, int(shapes), done.written_tokens, replicas)
        self._fingerprint = target.fingerprint()
        self._steps = done.steps
        self._tokens = done.trained_tokens
        self._checks = _Pause(workspace, done.check_seconds)
        self._saves = _Pause(workspace)

    def run(self, learning_rate: float, show: Callable[[], None]) -> None:
        workspace = self._workspace
        if workspace.progress.before is None:
            self._checks.run(self._measure_untrained)
            workspace.record(check_seconds=self._checks.seconds)
        student = self._objective.student
        training = itertools.islice(workspace.examples.every(), _VOCABULARY_SAMPLE)
        vocabulary = fit_vocabulary(training, self._held_out, student.vocab_size, student.coverage)
        while True:
            trainer = self._trainer(vocabulary)
            if state := workspace.read_state():
                trainer.restore(state)
            if self._train(trainer, learning_rate, show):
                break
            self._save_state(trainer)
            del trainer, state  # The teacher needs the memory.
            self._writer.write()
        self._keep_if_best(trainer)
        if not workspace.has_draft:
            logger.warning("Training did not improve the student, so it is saved as it began.")
            self._save(self._trainer(), self._untrained)

    def _train(self, trainer: Trainer, learning_rate: float, show: Callable[[], None]) -> bool:
        """The rate rises for a few steps, and then falls to 0 at the end.

        Gives False if it stopped before that, for the target to write more.
        """
        stream = batches(self._workspace.examples.shuffled(self._steps), self._shapes)
        batch = next(stream)
        while (left := self._share_left()) > 0 or not self._steps:
            if self._share_used() >= _USED_UP and self._writer.can_write:
                return False
            self._steps += 1
            self._tokens += int((batch.inputs.prefix_length - batch.start).sum())
            rate = learning_rate * min(self._steps / _WARM_UP_STEPS, max(left, 0))
            loss = trainer.step(batch, rate)
            batch = next(stream)
            if not math.isfinite(loss):
                self._workspace.forget_state()  # It may have been diverging already.
                raise Error(
                    f"The loss is not a number at step {self._steps}; check the student's weights, "
                    "or lower learning_rate."
                )
            if self._checks.is_due:
                self._checks.run(functools.partial(self._keep_if_best, trainer))
            if self._saves.is_due:
                self._saves.run(functools.partial(self._save_state, trainer))
            show()
        return True

    def _share_left(self) -> float:
        """The share of the time that is left before the last check, or of the passes if less."""
        done = self._workspace.progress
        end = self._deadline - 1.5 * self._checks.seconds
        of_time = (end - self._workspace.seconds) / max(1e-3, end - (done.writing_seconds or 0))
        return of_time if self._writer.can_write else min(of_time, 1 - self._share_used())

    def _share_used(self) -> float:
        passes = self._tokens / self._workspace.progress.written_tokens
        return min(passes / _MOST_PASSES, self._steps / _FEWEST_STEPS)

    def _trainer(self, vocabulary: np.ndarray | None = None) -> Trainer:
        """A trainer for that vocabulary, or by default for the student's whole one."""
        if vocabulary is None:
            vocabulary = np.arange(self._objective.student.vocab_size)
        target_vocab_size = self._target.weights.config.vocab_size
        return Trainer(self._objective, self._tensors, vocabulary, target_vocab_size)

    def _figures(self, trainer: Trainer) -> Figures:
        backend = self._objective.backend
        narrower = [] if compiles_slowly(backend) else self._shapes
        shapes = held_out_shapes(self._held_out, narrower, backend.replicas)
        return trainer.figures(batches(self._held_out, shapes))

    @property
    def _untrained(self) -> Figures:
        return Figures(*self._workspace.progress.before or ())

    def _measure_untrained(self) -> None:
        before = self._figures(self._trainer())
        if not math.isfinite(before.tokens_per_call):
            raise Error("The student's logits are not numbers; check its weights.")
        logger.info("Before training: %s.", before)
        self._workspace.record(before=tuple(before))

    def _keep_if_best(self, trainer: Trainer) -> None:
        found = self._figures(trainer)
        logger.info("After %d steps: %s.", self._steps, found)
        saved = self._workspace.progress.best_tokens_per_call
        has_draft = self._workspace.has_draft
        if found.tokens_per_call > (saved if has_draft else self._untrained.tokens_per_call):
            self._save(trainer, found)

    def _save_state(self, trainer: Trainer) -> None:
        arrays = trainer.state_arrays()
        if all(np.isfinite(array).all() for array in arrays.values()):
            self._workspace.save_state(arrays)
            self._workspace.record(steps=self._steps, trained_tokens=self._tokens)

    def _save(self, trainer: Trainer, figures: Figures) -> None:
        student = self._objective.student
        manifest = DraftManifest(
            student=student.kind,
            target=self._target.name,
            target_fingerprint=self._fingerprint,
            layers=student.layers,
            state_layers=student.state_layers or (),
            vocabulary=tuple(trainer.vocabulary.tolist()),
            **figures._asdict(),
        )
        # Recorded first: after a kill, the mark to beat is never below the saved student's.
        self._workspace.record(best_tokens_per_call=figures.tokens_per_call)
        self._workspace.save_draft(student.files(trainer.arrays()), manifest)
