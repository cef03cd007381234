"""All that a trained policy needs in order to act: NumPy and safetensors, never JAX."""
