"""Makes samples of records with images or audio, through the model's own processor."""
