"""What a row holds, the memory that holds rows, and the arithmetic on them."""
