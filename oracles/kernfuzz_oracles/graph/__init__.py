"""What a truth is recorded as, and the figures that its steps are judged by."""
