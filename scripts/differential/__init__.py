"""Sends the same commands to Hedgerow, Valkey and Redis 7.2, and compares the replies."""
