"""Training while machines are killed, frozen, cut off and replaced, under the real torchrun."""
