"""What differs between training frameworks."""
