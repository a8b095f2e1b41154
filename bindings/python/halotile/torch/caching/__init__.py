"""Results that are computed once, on all ranks, and kept in files."""
