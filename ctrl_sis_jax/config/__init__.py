"""The configs of the three GANs and of a direction search."""
