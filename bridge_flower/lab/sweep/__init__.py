"""A grid of runs on Ray, which resumes where it stopped."""
