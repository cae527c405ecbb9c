"""Pretrained networks in Linen, for inference. Layer names match the upstream state dict keys."""
