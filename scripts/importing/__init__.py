"""The parts of `check_import.py`."""
