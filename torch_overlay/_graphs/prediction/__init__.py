"""What a joint graph will hold and how long it will take, with a given plan."""
