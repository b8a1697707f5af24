"""Ways to guess the next tokens. Each kind has a `Drafter`, and a `DraftConfig` that names and
builds it. The loops that grow their chains and trees are here too."""
