"""What every part of the trainer uses: files, tables, seeds and ranks."""
