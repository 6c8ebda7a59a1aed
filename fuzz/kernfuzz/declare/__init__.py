"""What a user writes: sizes, inputs, ops and targets."""
