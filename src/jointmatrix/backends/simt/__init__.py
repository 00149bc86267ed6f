"""Lowering for GPUs, where a matrix is spread over the lanes of a sub-group. No vendor is named here."""
