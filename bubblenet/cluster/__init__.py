"""The Ray back end: connection, executor, Tune adapters, job queue, worker pool and job client."""
