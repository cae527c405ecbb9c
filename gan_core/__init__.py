"""Code that the models share: ops, datasets, the training loop, storage and image output."""

from gan_core.data.images.image_reader import read_photos
from gan_core.data.labels.class_list import read_classes
from gan_core.data.labels.label_reader import read_label_map
from gan_core.errors import InputError

__all__ = ["InputError", "read_classes", "read_label_map", "read_photos"]
