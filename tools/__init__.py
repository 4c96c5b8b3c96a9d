"""Generators of the manual's reference pages. `make docs` runs them, and they are not in the wheel."""
