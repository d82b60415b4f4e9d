"""The method itself. Pure: no files, processes, pandas or clock."""
