"""Stands in for flash-attn's module of this name."""

from opkiln.flash_attn.flash_attn_interface import *
