"""From a declaration to recipes, and from a recipe to arrays."""
