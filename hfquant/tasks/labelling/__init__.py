"""Models that label their input: classifiers, taggers and extractive question answering."""
