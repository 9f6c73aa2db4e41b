"""What the fixtures of a release hold."""
