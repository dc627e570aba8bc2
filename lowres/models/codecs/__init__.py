"""Neural audio codecs, which turn sound into codes and back."""
