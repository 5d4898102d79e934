"""The catalogue, the bus and the state derived from it. Imports no other part."""
