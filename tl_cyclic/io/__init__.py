"""Atomic file writes and managed output directories."""

from .atomic import check_regular_file, hold_lock, is_special_file, stage_files, write_atomically
from .output_directory import MANIFEST, OutputDirectory, find_nearest_existing_directory
