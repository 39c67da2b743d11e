"""What a run leaves in its output folder and shows on the terminal."""
