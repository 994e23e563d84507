"""The layers of flash-attn that models import."""
