"""Recipes say which method each weight gets. This package reads them and quantizes a model by one.

`load` reads a recipe, which `schema` and `requirements` define. `plan` applies it to a model's
shapes, and `execute` carries the plan out, with `static_ranges` for the methods that need activation statistics.
"""
