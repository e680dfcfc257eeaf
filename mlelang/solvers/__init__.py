"""Numerical methods on arrays and callables. They know nothing of the language."""
