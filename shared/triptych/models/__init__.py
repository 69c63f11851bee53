"""Model families and the layers that they are built from. Start at `family.py`."""
