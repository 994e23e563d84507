"""One module of benchmarks for each family, under the family's name.

A module names its benchmarks in `ON_GPU` and `ON_CPU`, which are lists of string literals. For each
name it has a function, with `_` for `-`, which takes `Settings` and yields comparisons and notes.
A module whose name starts with an underscore holds helpers.
"""
