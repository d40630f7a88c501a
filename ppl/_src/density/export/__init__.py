"""Samplers and functions as TFP distributions and bijectors."""
