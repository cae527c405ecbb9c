"""The GIRAFFE baseline: objects and background share one volume and one neural renderer."""
