"""From typed IR to running code."""
