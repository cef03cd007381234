"""Making, stepping, corrupting and restoring Gymnasium environments."""
