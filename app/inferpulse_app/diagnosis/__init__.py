"""The checks that `inferpulse doctor` makes."""
