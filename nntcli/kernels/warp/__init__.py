"""Resampling pictures, for augmentation."""
