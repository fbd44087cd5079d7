"""Writing a layout as the settings of a training framework."""
