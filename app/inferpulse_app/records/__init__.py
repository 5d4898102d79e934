"""Schemas for node responses and saved files, and queries on those files."""
