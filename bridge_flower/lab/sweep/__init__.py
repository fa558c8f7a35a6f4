"""A grid of runs, which resumes where it stopped."""
