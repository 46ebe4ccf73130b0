"""What makes one kind of device faster. It is applied to built networks from outside, and changes only rounding."""
