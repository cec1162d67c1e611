"""Detection of data set problems that inflate scores: duplicates, similar slices and shortcuts."""
