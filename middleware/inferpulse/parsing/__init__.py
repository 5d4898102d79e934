"""Values as people type them. It needs no pydantic, so that a command starts quickly."""
