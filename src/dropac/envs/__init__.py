"""Makes, steps and restores Gymnasium environments, and corrupts their rewards."""
