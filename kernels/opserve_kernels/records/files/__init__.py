"""Where records lie: on a disk, in a bucket or in an open file. Only this folder opens them."""
