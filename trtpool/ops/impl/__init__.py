"""Lowerings and references that several operators share."""
