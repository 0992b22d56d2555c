"""Files of weights and predictions. They are read and written in pieces, never held whole."""
