"""The camera, volume rendering, feature fields and StyleGAN2 layers."""
