import right


class ModelNew(right.ModelNew):
    padding = 0.0
