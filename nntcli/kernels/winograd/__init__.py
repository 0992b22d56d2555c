"""3x3 and 5x5 convolution by Winograd's method."""
