"""Sums of independent draws whose law has a closed form, or a short recursion."""
