"""Ways to guess the next tokens. Each file has a `Drafter`, and the `DraftConfig` that names it."""
