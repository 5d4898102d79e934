"""Why prompts missed the prefix cache, and what a cache of another size would have hit."""
