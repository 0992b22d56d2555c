"""The learning rate, the optimizer's coefficients and the loss scale of a training step."""
