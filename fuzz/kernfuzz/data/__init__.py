"""The plain data that every stage exchanges: recipes, verdicts, findings and events."""
