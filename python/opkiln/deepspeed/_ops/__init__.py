"""One adapter for each op that DeepSpeed loads, under DeepSpeed's name for it."""
