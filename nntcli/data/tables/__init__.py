"""Tables: from text, through a cache of numbers, to the arrays that a model takes."""
