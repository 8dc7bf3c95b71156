"""The maths of the models, on `keras.ops`: no files, no devices, no back ends."""
