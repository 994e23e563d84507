"""One module for each row of the self-test, named for the family that it checks.

A module has a function of its own name, which checks the family's kernels, and one named for each
of the family's ops in `_catalog.py`. Each takes a device and yields `Check`s. A module whose name
starts with an underscore holds helpers.
"""
