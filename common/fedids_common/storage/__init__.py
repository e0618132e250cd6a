"""The versioned container format for stored tensors."""
