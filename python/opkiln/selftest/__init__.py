"""The checks behind `opkiln selftest`. Nothing here is for import."""
