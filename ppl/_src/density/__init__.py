"""Log densities of sampling programs."""
