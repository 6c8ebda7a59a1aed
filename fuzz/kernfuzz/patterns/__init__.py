"""The versioned code that turns a recipe's names into values, indices and strides."""
