"""Getting fits done, and keeping them: workers, the journal, the run folder and the driver."""
