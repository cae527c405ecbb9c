"""The generators, the discriminators and their layers."""
