"""Class lists, label maps, and their pairing with images."""
