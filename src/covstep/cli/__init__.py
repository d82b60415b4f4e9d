"""The `covstep` command."""
