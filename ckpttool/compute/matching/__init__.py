"""Finding a tensor among others by its values alone. These modules import numpy."""
