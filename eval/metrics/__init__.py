"""The metrics, and their results with protocols."""
