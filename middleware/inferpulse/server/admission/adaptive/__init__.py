"""`admission="adaptive"`: holds the backlog here, and releases it as the engine has room."""
