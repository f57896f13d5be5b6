"""Patterns that exporters write for one operator, and their replacement by that operator."""
