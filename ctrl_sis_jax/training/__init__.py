"""Training of OASIS, SPADE and SC-GAN."""
