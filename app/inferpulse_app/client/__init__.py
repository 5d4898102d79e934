"""HTTP client for a running node's admin routes."""
