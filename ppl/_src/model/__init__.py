"""Named sites, and the transforms over them."""
