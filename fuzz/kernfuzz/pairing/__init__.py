"""`kf.pair`: a declaration inferred from an example, by asking the reference what else it accepts."""
