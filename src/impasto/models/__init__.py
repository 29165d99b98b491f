"""Private. The networks, each written once against the graph builder, and the configs that describe them."""
