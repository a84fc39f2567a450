"""From a folder of Arrow files to batches of tensors: `memfit.Loader`."""
