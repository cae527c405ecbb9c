"""What GIRAFFE HD and GIRAFFE share: the base model, losses and optimizer."""
