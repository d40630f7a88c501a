"""Facts about a program: masks, where elements move, value ranges and key lineage."""
