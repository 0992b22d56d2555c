"""Raw records, .npy, .npz and IDX files as data sets."""
