"""Between users and the engine: from inputs to prompts, and from completions to text."""
