"""Writes tests/data/transformers.json: what the transformers library gives on the small models.

Run it in the peers' environment, which scripts/benchmark.sh makes.
"""

import json
from pathlib import Path
from typing import Any

import torch
import transformers

# Long enough to reach the last bucket of T5's relative positions, in both stacks.
LONG = " ".join(
    f"On day {day} the ship sailed {day * 7} miles further north, and the crew grew colder."
    for day in range(1, 10)
)
T5_TEXTS = ["translate English to German: The house is wonderful.", f"summarize: {LONG}"]
GPT2_TEXTS = ["The", "My favourite thing about the city of Paris is", LONG]
MODELS = {
    "google-t5/t5-small": T5_TEXTS,
    "google/flan-t5-small": T5_TEXTS,
    "openai-community/gpt2": GPT2_TEXTS,
}
COLUMNS = list(range(0, 32000, 1999))
NEW_TOKENS = 32


@torch.no_grad()
def case(model: Any, tokenizer: Any, text: str) -> dict[str, Any]:
    ids = torch.tensor([tokenizer.encode(text)])
    output = model.generate(ids, max_new_tokens=NEW_TOKENS, do_sample=False, num_beams=1)[0]
    if model.config.is_encoder_decoder:
        forced, greedy = [0, *ids[0].tolist()], output[1:]
        logits = model(ids, decoder_input_ids=torch.tensor([forced])).logits[0]
    else:
        forced, greedy = ids[0].tolist(), output[ids.shape[1] :]
        logits = model(ids).logits[0]
    positions = list(range(len(forced)))[:: -max(1, len(forced) // 10)]
    return {
        "text": text,
        "ids": ids[0].tolist(),
        "greedy": greedy.tolist(),
        "forced": forced,
        "positions": positions,
        "logits": logits[positions][:, COLUMNS].double().round(decimals=5).tolist(),
    }


def main() -> None:
    cases = {}
    for name, texts in MODELS.items():
        kind = "AutoModelForSeq2SeqLM" if "t5" in name else "AutoModelForCausalLM"
        model = getattr(transformers, kind).from_pretrained(name, dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        cases[name] = [case(model, tokenizer, text) for text in texts]
    stored = {"version": transformers.__version__, "columns": COLUMNS, "new_tokens": NEW_TOKENS}
    path = Path(__file__).parents[1] / "tests/data/transformers.json"
    path.write_text(json.dumps(stored | {"cases": cases}) + "\n")


if __name__ == "__main__":
    main()
