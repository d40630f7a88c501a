"""Loops that stop on their own draws."""
