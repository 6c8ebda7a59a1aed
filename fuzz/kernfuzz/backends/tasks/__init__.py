"""Tasks in KernelBench's form: a reference file and its candidates, as targets for `kernfuzz check`.

Only `source` may be imported without torch.
"""
