"""What Python is told. Each module has an `install`, and replaces one family of torch's names."""
