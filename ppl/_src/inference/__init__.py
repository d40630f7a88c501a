"""From a simulator to its posterior, on BlackJAX, optax and ArviZ."""
