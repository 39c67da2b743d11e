"""Predicts how long a plan takes, and draws simulated and measured steps."""
