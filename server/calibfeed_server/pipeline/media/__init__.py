"""Images and audio: from a record, through a processor, to packed tensors."""
