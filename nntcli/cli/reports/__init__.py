"""What the commands show: progress, scores, predictions, profiles and memory plans."""
