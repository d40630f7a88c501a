"""Rules, each of which undoes one equation. `inversion.registry` lists them."""
