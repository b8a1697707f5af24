"""Input files, folders on a disk or in a bucket, logs, the disk cache and progress bars."""
