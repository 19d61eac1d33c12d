"""Places off the device where saved tensors wait for their backward."""
