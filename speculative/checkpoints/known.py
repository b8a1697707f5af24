"""What is known about public models."""

_DRAFTS = {
    "google-t5/t5-small": ("t5-base", "t5-large", "t5-3b", "t5-11b"),
    "google/flan-t5-small": ("flan-t5-base", "flan-t5-large", "flan-t5-xl", "flan-t5-xxl"),
    "distilbert/distilgpt2": ("gpt2-medium", "gpt2-large", "gpt2-xl"),
}
_PUBLISHERS = ("", "google", "google-t5", "openai-community")


def best_draft(target: str) -> str:
    """The draft for a user who names none. Copying needs nothing, so it suits any target."""
    publisher, _, model = target.lower().rpartition("/")
    for draft, targets in _DRAFTS.items():
        if publisher in _PUBLISHERS and model in targets:
            return f"{draft}+copy"
    return "copy"
