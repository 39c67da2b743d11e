"""The config: its sections, the tree that they form, and its text."""
