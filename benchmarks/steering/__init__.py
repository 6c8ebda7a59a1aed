"""How soon a run reaches a rare branch of a simulated kernel, with steering and without."""
