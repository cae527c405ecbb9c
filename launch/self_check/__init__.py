"""The checks that `launch.check` runs."""
