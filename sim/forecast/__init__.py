"""How a trace's rows would go on arriving, and what a cache would make of them."""
