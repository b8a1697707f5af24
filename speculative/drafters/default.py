"""Chooses the default draft from the target's shapes and precision, the device and its memory."""

from speculative.checkpoints.hub import Gated
from speculative.drafters.cascade import CascadeRecipe
from speculative.drafters.copy import CopyOrRecipe, CopyRecipe
from speculative.drafters.recipe import Estimate, Recipe
from speculative.drafters.registry import open_draft
from speculative.drafters.rounded import SelfRecipe
from speculative.errors import Error, logger
from speculative.models.stored import StoredModel
from speculative.models.timing import Timing
from speculative.text import Tokenizer

USUAL_TOKENS = 32  # In an input, and in its output.
_MEMORY_SHARE = 0.5  # Of what is free beside the target. Caches need the rest.


def speedup(estimate: Estimate, batch: int = 1, input_tokens: float = USUAL_TOKENS) -> float:
    """Over plain decoding's steps, with the time that the draft takes to read the inputs."""
    costs = estimate.costs
    gamma, width = costs.best_gamma(batch), costs.widest_gamma(batch)
    seconds = costs.padded_seconds_per_token(gamma, width, batch, estimate.coverage)
    reading = estimate.prefill * batch * input_tokens / USUAL_TOKENS
    return float(costs.target(batch) / (seconds + reading))


def open_sibling(target: StoredModel, tokenizer: Tokenizer | None, fetch: bool) -> Recipe | None:
    """The small public model with the target's vocabulary, if there is one and it can be had."""
    if target.sibling is None:
        return None
    try:
        sibling = open_draft(target.sibling, target.name, tokenizer)
        for model in sibling.models if fetch else ():
            model.fetch()
    except Error as error:
        # It changes only the speed, so it is routine unless the user can mend it.
        say = logger.warning if isinstance(error, Gated) else logger.info
        say("Drafting without %s. %s", target.sibling, error)
        return None
    return sibling


def candidates(target: Timing, sibling: Recipe | None, free_bytes: float) -> list[Recipe]:
    """Those that fit, the best for a single input first."""
    copy, rounded = CopyRecipe(), SelfRecipe()
    cheap: list[Recipe] = [copy] if sibling is None else [CopyOrRecipe(sibling), copy]
    recipes = [CascadeRecipe.of(cheap[0], rounded), *cheap]
    estimates = {recipe.name: recipe.estimate(target) for recipe in recipes}
    room = max(0, _MEMORY_SHARE * free_bytes)
    fitting = [recipe for recipe in recipes if estimates[recipe.name].bytes <= room]
    return sorted(fitting, key=lambda recipe: -speedup(estimates[recipe.name]))


def default_drafts(target: Timing, sibling: Recipe | None, free_bytes: float) -> list[Recipe]:
    """The best candidate, and those that need no further memory. A batch may suit one of them."""
    best, *others = candidates(target, sibling, free_bytes)
    return [
        best,
        *(
            other
            for other in others
            if set(other.models) <= set(best.models) and other.shares_cache <= best.shares_cache
        ),
    ]
