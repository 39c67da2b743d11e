"""Starting ranks, their meeting, signals, failures and restarts."""
