"""The same campaign on dask.distributed: each Dask worker holds ordinary workers for the run."""
