"""The Python front: SAC, TD3, DDPG and what their users expect of them."""
