"""Kernel injection into the layers of transformers, for `init_inference` and the hybrid engine.

`layouts` lists the layers that opkiln knows, `original` reads one or refuses it, and `comparison`
tries its replacement. `block` orders the `operations` of a layer, and `layer_call` runs them: for
`injected_layer` on fused weights, and for `hybrid` on those that are being trained. `graphs`
replays them, and `model` does the whole injection for one model.
"""
