"""The page under `/pulse/`."""
