"""The distribution functions of the scalar laws, as logs that keep their digits far out in either tail."""
